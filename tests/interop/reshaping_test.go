package interop

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	oxia "github.com/oxia-db/oxia-client-go"
)

const (
	jobs          = 20
	writers       = 4
	keysPerWriter = 40
	stillRecords  = 300
)

// A record's modification count says how often it was written, so a lost or doubled write shows.
type writer struct {
	client oxia.SyncClient
	log    *notificationLog
	name   int
	counts [keysPerWriter]int64
	done   atomic.Int64
}

// Every other record has a partition key.
func (w *writer) record(index int) (string, []oxia.BaseOption) {
	key := fmt.Sprintf("live-%d-%02d", w.name, index)
	if index%2 == 0 {
		return key, nil
	}
	return key, []oxia.BaseOption{oxia.PartitionKey(fmt.Sprint("owner-", index))}
}

func (w *writer) step(t *testing.T, index int) error {
	key, partition := w.record(index)
	var options []oxia.PutOption
	var getOptions []oxia.GetOption
	for _, option := range partition {
		options, getOptions = append(options, option), append(getOptions, option)
	}
	value := strconv.FormatInt(w.counts[index], 10)
	_, version, err := w.client.Put(t.Context(), key, []byte(value), options...)
	if err != nil || version.ModificationsCount != w.counts[index] {
		return fmt.Errorf("write %s of %s gave %+v, %v", value, key, version, err)
	}
	w.counts[index]++
	w.log.addPut(key, version)
	if _, found, _, err := w.client.Get(t.Context(), key, getOptions...); err != nil || string(found) != value {
		return fmt.Errorf("after write %s, %s has %q, %v", value, key, found, err)
	}
	_, version, err = w.client.Put(t.Context(), "brief-"+key, nil, oxia.ExpectedRecordNotExists())
	if err != nil {
		return err
	}
	w.log.addPut("brief-"+key, version)
	w.log.add(oxia.Notification{Type: oxia.KeyDeleted, Key: "brief-" + key, VersionId: -1})
	return w.client.Delete(t.Context(), "brief-"+key, oxia.ExpectedVersionId(version.VersionId))
}

func listStill(t *testing.T, client oxia.AsyncClient) (err error) {
	var keys []string
	for result := range client.List(t.Context(), "still-", "still.") {
		keys, err = append(keys, result.Keys...), errors.Join(err, result.Err)
	}
	// The client says this by itself, if its map changes while it is starting the call.
	if errors.Is(err, oxia.ErrShardNotFound) {
		return nil
	}
	slices.Sort(keys)
	if all := len(keys); err != nil || all != stillRecords || len(slices.Compact(keys)) != all {
		return fmt.Errorf("a list gave %d keys, %v", all, err)
	}
	return nil
}

func TestWritersReadersAndSubscribersRunThroughSplitsAndMerges(t *testing.T) {
	onEach(t, runThroughSplitsAndMerges)
}

func runThroughSplitsAndMerges(t *testing.T, address string) {
	c := calls{t, connect(t, address)}
	for number := range stillRecords {
		c.put(fmt.Sprint("still-", number), "x")
	}

	lister, err := oxia.NewAsyncClient(address)
	check(t, err)
	defer lister.Close()

	// The second subscriber reads nothing until the last job has ended.
	var expected notificationLog
	live, lagging := subscribe(t, connect(t, address)), subscribe(t, connect(t, address))
	live.start()

	var stop atomic.Bool
	var running sync.WaitGroup
	finish := func() { stop.Store(true); running.Wait() }
	defer finish()
	repeat := func(step func(turn int) error) {
		running.Go(func() {
			for turn := 0; !stop.Load(); turn++ {
				if err := step(turn); err != nil {
					t.Error(err)
					stop.Store(true)
				}
			}
		})
	}
	var all [writers]writer
	for name := range all {
		w := &all[name]
		w.name, w.client, w.log = name, c.client, &expected
		if name%2 == 0 {
			w.client = connect(t, address)
		}
		repeat(func(turn int) error { defer w.done.Add(1); return w.step(t, turn%keysPerWriter) })
	}
	repeat(func(int) error { return listStill(t, lister) })

	for job := range jobs {
		reshape(t, address, job)
		for name := range all {
			for wanted := all[name].done.Load() + 5; all[name].done.Load() < wanted && !stop.Load(); {
				time.Sleep(time.Millisecond)
			}
		}
	}
	finish()

	lagging.start()
	live.verify(t, &expected)
	lagging.verify(t, &expected)

	var want []string
	for name := range all {
		for index, count := range all[name].counts {
			key, _ := all[name].record(index)
			want = append(want, fmt.Sprintf("%s=%d", key, count-1))
		}
	}
	fresh := calls{t, connect(t, address)}
	fresh.equal(fresh.scan("", "still"), strings.Join(want, " "))
	run(t, address, "verify")
}

// reshape does one of five kinds of job, in turn, and waits for it.
func reshape(t *testing.T, address string, job int) {
	ids := shardIDs(t, address)
	id := func(place int) string { return fmt.Sprint(ids[(job%max(len(ids)-2, 1)+place)%len(ids)]) }
	switch job % 5 {
	case 0:
		admin, err := oxia.NewAdminClient(address, nil, nil)
		check(t, err)
		defer admin.Close()
		check(t, admin.SplitShard(t.Context(), "default", ids[0], nil).Error)
		for slices.Contains(shardIDs(t, address), ids[0]) {
			time.Sleep(5 * time.Millisecond)
		}
		run(t, address, "resume") // It waits for the job to retire the parent.
	case 1:
		run(t, address, "split", id(0), "--into", "3")
	case 2:
		run(t, address, "merge", id(0), id(1))
	case 3:
		run(t, address, "split", id(1), "--strategy", "link")
	case 4:
		run(t, address, "merge", id(0), id(1), id(2))
	}
}
