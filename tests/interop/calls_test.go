package interop

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	oxia "github.com/oxia-db/oxia-client-go"
	"github.com/oxia-db/oxia-client-go/auth"
)

// With OTHER_SERVER set to an empty server's address, the same calls and answers are checked there.
func TestCalls(t *testing.T) {
	if address := os.Getenv("OTHER_SERVER"); address != "" {
		checkCalls(calls{t, connect(t, address)})
		return
	}
	for _, shards := range []string{"1", "3"} {
		t.Run(shards, func(t *testing.T) {
			onEach(t, func(t *testing.T, address string) {
				run(t, address, "reshard", shards)
				checkCalls(calls{t, connect(t, address)})
			})
		})
	}
}

type calls struct {
	*testing.T
	client oxia.SyncClient
}

func (c calls) equal(got, want any) {
	c.Helper()
	if !reflect.DeepEqual(got, want) {
		c.Errorf("got %v, want %v", got, want)
	}
}

func (c calls) put(key, value string, options ...oxia.PutOption) oxia.Version {
	c.Helper()
	stored, version, err := c.client.Put(c.Context(), key, []byte(value), options...)
	check(c.T, err)
	c.equal(stored, key)
	return version
}

func (c calls) failedPut(key string, options ...oxia.PutOption) error {
	_, _, err := c.client.Put(c.Context(), key, []byte("never"), options...)
	return err
}

// get gives "key=value", or "none".
func (c calls) get(key string, options ...oxia.GetOption) string {
	c.Helper()
	found, value, _, err := c.client.Get(c.Context(), key, options...)
	if errors.Is(err, oxia.ErrKeyNotFound) {
		return "none"
	}
	check(c.T, err)
	return found + "=" + string(value)
}

func (c calls) list(from, to string, options ...oxia.ListOption) string {
	c.Helper()
	keys, err := c.client.List(c.Context(), from, to, options...)
	check(c.T, err)
	slices.Sort(keys) // The client does not order them across shards.
	return strings.Join(keys, " ")
}

func (c calls) scan(from, to string, options ...oxia.RangeScanOption) string {
	c.Helper()
	var records []string
	for record := range c.client.RangeScan(c.Context(), from, to, options...) {
		check(c.T, record.Err)
		records = append(records, record.Key+"="+string(record.Value))
	}
	return strings.Join(records, " ")
}

func checkCalls(c calls) {
	for _, part := range []func(calls){versions, conditions, comparisons, ranges, partitions, sizes, notifications} {
		part(c)
	}
}

func versions(c calls) {
	c.equal(c.get("v"), "none")
	first, second := c.put("v", "1"), c.put("v", "2")
	c.equal([]int64{first.ModificationsCount, second.ModificationsCount}, []int64{0, 1})
	c.equal(second.VersionId > first.VersionId, true)
	c.equal(first.ModifiedTimestamp, first.CreatedTimestamp)
	c.equal(second.CreatedTimestamp, first.CreatedTimestamp)
	c.equal(time.Since(time.UnixMilli(int64(second.ModifiedTimestamp))).Abs() < time.Hour, true)
	_, _, read, err := c.client.Get(c.Context(), "v")
	check(c.T, err)
	c.equal(read, second)
	c.equal(c.get("v", oxia.IncludeValue(false)), "v=")

	check(c.T, c.client.Delete(c.Context(), "v"))
	c.equal(c.client.Delete(c.Context(), "v"), oxia.ErrKeyNotFound)
	again := c.put("v", "")
	c.equal(again.ModificationsCount, int64(0))
	c.equal(again.VersionId > second.VersionId, true)
	c.equal(c.get("v"), "v=")
}

func conditions(c calls) {
	c.equal(c.failedPut("c", oxia.ExpectedVersionId(7)), oxia.ErrUnexpectedVersionId)
	c.equal(c.client.Delete(c.Context(), "c", oxia.ExpectedVersionId(7)), oxia.ErrUnexpectedVersionId)
	c.equal(c.client.Delete(c.Context(), "c", oxia.ExpectedVersionId(oxia.VersionIdNotExists)), oxia.ErrKeyNotFound)
	first := c.put("c", "1", oxia.ExpectedRecordNotExists())
	c.equal(c.failedPut("c", oxia.ExpectedRecordNotExists()), oxia.ErrUnexpectedVersionId)
	second := c.put("c", "2", oxia.ExpectedVersionId(first.VersionId))
	c.equal(c.failedPut("c", oxia.ExpectedVersionId(first.VersionId)), oxia.ErrUnexpectedVersionId)
	c.equal(c.client.Delete(c.Context(), "c", oxia.ExpectedVersionId(first.VersionId)), oxia.ErrUnexpectedVersionId)
	c.equal(c.get("c"), "c=2")
	check(c.T, c.client.Delete(c.Context(), "c", oxia.ExpectedVersionId(second.VersionId)))
	c.equal(c.get("c"), "none")
}

func comparisons(c calls) {
	for _, key := range []string{"k2", "k4", "k6"} {
		c.put(key, key)
	}
	all := func(key string) string {
		return strings.Join([]string{
			c.get(key, oxia.ComparisonLower()), c.get(key, oxia.ComparisonFloor()), c.get(key, oxia.ComparisonEqual()),
			c.get(key, oxia.ComparisonCeiling()), c.get(key, oxia.ComparisonHigher()),
		}, " ")
	}
	c.equal(all("k4"), "k2=k2 k4=k4 k4=k4 k4=k4 k6=k6")
	c.equal(all("k5"), "k4=k4 k4=k4 none k6=k6 k6=k6")
	c.equal(all("k2"), "none k2=k2 k2=k2 k2=k2 k4=k4")
	c.equal(all("w"), "v= v= none none none")
}

func ranges(c calls) {
	for _, key := range []string{"r1", "r2", "r3", "r4", "ré"} {
		c.put(key, "x")
	}
	c.equal(c.list("r1", "r4"), "r1 r2 r3")
	c.equal(c.list("r4", ""), "r4 ré v")
	c.equal(c.list("", "k4"), "k2")
	c.equal(c.list("r2", "r2"), "")
	c.equal(c.scan("r2", "s"), "r2=x r3=x r4=x ré=x")
	c.equal(c.scan("s", "t"), "")
	check(c.T, c.client.DeleteRange(c.Context(), "r2", "r4"))
	check(c.T, c.client.DeleteRange(c.Context(), "s", "t"))
	c.equal(c.scan("r", "s"), "r1=x r4=x ré=x")
}

func partitions(c calls) {
	alice := oxia.PartitionKey("alice")
	for _, key := range []string{"p/a/b", "p/a", "p/b", "p0"} {
		c.put(key, "x", alice)
	}
	c.equal(c.put("p/a", "y", alice).ModificationsCount, int64(1))
	c.equal(c.get("p/a", alice), "p/a=y")
	c.equal(c.get("p/aa", alice, oxia.ComparisonFloor()), "p/a/b=x")
	c.equal(c.scan("p/", "p0", alice), "p/a=y p/a/b=x p/b=x")
	check(c.T, c.client.Delete(c.Context(), "p/a", alice))
	check(c.T, c.client.DeleteRange(c.Context(), "p/b", "p/c", alice))
	c.equal(c.list("p", "q", alice), "p/a/b p0")
}

// Together these are more than the client takes in one message.
func sizes(c calls) {
	value := strings.Repeat("0123456789", 10_000)
	for number := range 60 {
		c.put(fmt.Sprintf("big%02d", number), value)
	}
	c.equal(len(c.scan("big", "bih")), 60*len("big00= "+value)-1)
}

func notifications(c calls) {
	subscription, err := c.client.GetNotifications()
	check(c.T, err)
	defer subscription.Close()
	next := func() oxia.Notification {
		select {
		case notification := <-subscription.Ch():
			return *notification
		case <-time.After(time.Minute):
			c.Fatal("no notification came")
			return oxia.Notification{}
		}
	}
	created := c.put("n", "1")
	c.equal(next(), oxia.Notification{Type: oxia.KeyCreated, Key: "n", VersionId: created.VersionId})
	c.equal(c.failedPut("n", oxia.ExpectedRecordNotExists()), oxia.ErrUnexpectedVersionId)
	modified := c.put("n", "2")
	c.equal(next(), oxia.Notification{Type: oxia.KeyModified, Key: "n", VersionId: modified.VersionId})
	check(c.T, c.client.Delete(c.Context(), "n"))
	c.equal(next(), oxia.Notification{Type: oxia.KeyDeleted, Key: "n", VersionId: -1})
	check(c.T, c.client.DeleteRange(c.Context(), "p", "q", oxia.PartitionKey("alice")))
	c.equal(next(), oxia.Notification{Type: oxia.KeyRangeRangeDeleted, Key: "p", VersionId: -1, KeyRangeEnd: "q"})
}

func TestLaterFeaturesAreRefused(t *testing.T) {
	address := serve(t)
	c := calls{t, connect(t, address, oxia.WithRequestTimeout(2*time.Second))}
	_, _, _, indexed := c.client.Get(t.Context(), "k", oxia.UseIndex("i"))
	_, listed := c.client.List(t.Context(), "a", "z", oxia.UseIndex("i"))
	for _, err := range []error{
		c.failedPut("k", oxia.SecondaryIndex("i", "s")),
		c.failedPut("k", oxia.PartitionKey("p"), oxia.SequenceKeysDeltas(1)),
		indexed, listed,
	} {
		c.equal(strings.Contains(fmt.Sprint(err), "shardsplit has no"), true)
	}
	c.equal(c.list("", ""), "")
	_, err := oxia.NewSyncClient(address, oxia.WithNamespace("other"))
	c.equal(strings.Contains(fmt.Sprint(err), "namespace not found"), true)
}

func TestToken(t *testing.T) {
	file := filepath.Join(t.TempDir(), "token")
	check(t, os.WriteFile(file, []byte("sesame\n"), 0o600))
	address := serve(t, "--token-file", file)
	bearing := func(token string) oxia.ClientOption {
		return oxia.WithAuthentication(auth.NewTokenAuthenticationWithToken(token, false))
	}
	if _, err := oxia.NewSyncClient(address, bearing("barley")); !strings.Contains(fmt.Sprint(err), "token is wrong") {
		t.Errorf("a wrong token gave %v", err)
	}
	calls{t, connect(t, address, bearing("sesame"))}.put("k", "v")
}
