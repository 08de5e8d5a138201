package interop

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	oxia "github.com/oxia-db/oxia-client-go"
)

const notificationTimeout = time.Minute

// notificationLog holds the notifications of each key, in order.
type notificationLog struct {
	mutex sync.Mutex
	byKey map[string][]oxia.Notification
	count int
}

func (l *notificationLog) add(notification oxia.Notification) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.byKey == nil {
		l.byKey = map[string][]oxia.Notification{}
	}
	l.byKey[notification.Key] = append(l.byKey[notification.Key], notification)
	l.count++
}

// addPut adds the notification of a put that returned version.
func (l *notificationLog) addPut(key string, version oxia.Version) {
	kind := oxia.KeyModified
	if version.ModificationsCount == 0 {
		kind = oxia.KeyCreated
	}
	l.add(oxia.Notification{Type: kind, Key: key, VersionId: version.VersionId})
}

func (l *notificationLog) getCount() int {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.count
}

// subscriber records the notifications of one subscription.
type subscriber struct {
	subscription oxia.Notifications
	received     notificationLog
	reader       sync.WaitGroup
}

func subscribe(t *testing.T, client oxia.SyncClient) *subscriber {
	t.Helper()
	subscription, err := client.GetNotifications()
	check(t, err)
	return &subscriber{subscription: subscription}
}

// start begins to read the subscription.
func (s *subscriber) start() {
	s.reader.Go(func() {
		for notification := range s.subscription.Ch() {
			s.received.add(*notification)
		}
	})
}

// verify closes the subscription once it has had as many notifications as expected, and fails the
// test unless each key had exactly those of expected, in order.
func (s *subscriber) verify(t *testing.T, expected *notificationLog) {
	t.Helper()
	deadline := time.Now().Add(notificationTimeout)
	for s.received.getCount() < expected.count && time.Now().Before(deadline) {
		time.Sleep(5 * time.Millisecond)
	}
	check(t, s.subscription.Close())
	s.reader.Wait()
	if maps.EqualFunc(s.received.byKey, expected.byKey, slices.Equal) {
		t.Logf("received each of %d notifications once", expected.count)
		return
	}
	surplus := map[oxia.Notification]int{}
	for log, increment := range map[*notificationLog]int{&s.received: 1, expected: -1} {
		for _, notification := range slices.Concat(slices.Collect(maps.Values(log.byKey))...) {
			surplus[notification] += increment
		}
	}
	var missingCount, extraCount int
	for _, count := range surplus {
		missingCount, extraCount = missingCount+max(-count, 0), extraCount+max(count, 0)
	}
	t.Errorf("expected %d notifications in order for each key: %d are missing, %d are extra",
		expected.count, missingCount, extraCount)
}

// putKeys puts 40 keys, which hash to all shards, and adds their notifications to expected.
func putKeys(t *testing.T, client oxia.SyncClient, expected *notificationLog) {
	t.Helper()
	for number := range 40 {
		key := fmt.Sprint("key-", number)
		expected.addPut(key, calls{t, client}.put(key, "value"))
	}
}

func mergeAllShards(t *testing.T, address string) {
	t.Helper()
	args := []string{"merge"}
	for _, id := range shardIDs(t, address) {
		args = append(args, fmt.Sprint(id))
	}
	run(t, address, args...)
}

// runThroughFaults subscribes at address, and merges shards before and after injectFaults. That
// may call put with the address of a live server.
func runThroughFaults(t *testing.T, address string, injectFaults func(put func(address string))) {
	run(t, address, "split", "0", "--into", "3")
	var expected notificationLog
	put := func(address string) { putKeys(t, connect(t, address), &expected) }
	s := subscribe(t, connect(t, address))
	s.start()
	put(address)
	mergeAllShards(t, address)
	put(address)

	injectFaults(put)
	run(t, address, "split", fmt.Sprint(shardIDs(t, address)[0]))
	put(address)
	mergeAllShards(t, address)
	put(address)
	s.verify(t, &expected)
}

func TestSubscriptionSurvivesRestart(t *testing.T) {
	s := startServer(t, t.TempDir())
	runThroughFaults(t, s.address, func(put func(string)) {
		s.kill(t)
		s.start(t)
		put(s.address)
	})
}

// The first node to be killed has led from the start. The second has the assignments stream.
func TestSubscriptionSurvivesFailover(t *testing.T) {
	nodes := startCluster(t)
	runThroughFaults(t, nodes[2].address, func(put func(string)) {
		for _, node := range []*server{nodes[0], nodes[2]} {
			node.kill(t)
			put(nodes[1].address)
			node.start(t)
		}
	})
}

func TestResumePastRetentionReportsMissedNotifications(t *testing.T) {
	directory := t.TempDir()
	check(t, command("--dir", directory, "init", "--feed-seconds", "0").Run())
	primary := startServer(t, directory)
	s := subscribe(t, connect(t, primary.address))
	s.start()

	// The store serves at an address that the client does not know, until the put has been trimmed.
	primary.kill(t)
	other := startServer(t, directory)
	run(t, other.address, "put", "key", "value")
	for !strings.Contains(string(run(t, other.address, "status", "--json")), `"log":{"bytes":0,`) {
		time.Sleep(20 * time.Millisecond)
	}
	other.kill(t)
	primary.start(t)

	var expected notificationLog
	expected.add(oxia.Notification{Type: oxia.NotificationsMissed, VersionId: -1})
	s.verify(t, &expected)
}
