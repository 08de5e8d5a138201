// Package interop drives the shardsplit command with Oxia's published Go client.
package interop

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	oxia "github.com/oxia-db/oxia-client-go"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func command(args ...string) *exec.Cmd {
	cmd := exec.Command(os.Getenv("SHARDSPLIT"), args...)
	cmd.Stderr = os.Stderr
	return cmd
}

// server is one `shardsplit serve` process, which can be killed and started again at its address.
type server struct {
	directory string
	address   string
	flags     []string
	process   *exec.Cmd
}

// startServer serves the store in directory on a free port. The process must exit with 0 on SIGTERM.
func startServer(t *testing.T, directory string, flags ...string) *server {
	t.Helper()
	if os.Getenv("SHARDSPLIT") == "" {
		t.Fatal("SHARDSPLIT must name the binary; run `make interop`")
	}
	s := &server{directory: directory, address: "127.0.0.1:0", flags: flags}
	t.Cleanup(func() {
		if s.process != nil {
			check(t, s.process.Process.Signal(syscall.SIGTERM))
			check(t, s.process.Wait())
		}
	})
	s.start(t)
	return s
}

func (s *server) start(t *testing.T) {
	t.Helper()
	cmd := command(append([]string{"--dir", s.directory, "serve", "--listen", s.address, "--log", "warn"}, s.flags...)...)
	out, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	s.process = cmd
	line, err := bufio.NewReader(out).ReadString('\n')
	check(t, err)
	words := strings.Fields(line)
	s.address = words[len(words)-1]
}

func (s *server) kill(t *testing.T) {
	t.Helper()
	check(t, s.process.Process.Kill())
	_ = s.process.Wait()
	s.process = nil
}

// serve starts a server on a new store, and returns its address.
func serve(t *testing.T, flags ...string) string {
	t.Helper()
	return startServer(t, t.TempDir(), flags...).address
}

// startCluster starts three nodes with default flags, and waits until each has a replica.
func startCluster(t *testing.T) []*server {
	t.Helper()
	nodes := []*server{startServer(t, t.TempDir())}
	for range 2 {
		nodes = append(nodes, startServer(t, t.TempDir(), "--join", nodes[0].address))
	}
	for !strings.Contains(string(run(t, nodes[2].address, "status", "--json")), `"replicas":[1,2,3]`) {
		time.Sleep(20 * time.Millisecond)
	}
	return nodes
}

// onEach runs a test on a server that stands alone, and on three nodes. Of those it is given one
// that leads nothing at first.
func onEach(t *testing.T, test func(t *testing.T, address string)) {
	t.Run("alone", func(t *testing.T) { test(t, serve(t)) })
	t.Run("cluster", func(t *testing.T) { test(t, startCluster(t)[2].address) })
}

func run(t *testing.T, address string, args ...string) []byte {
	t.Helper()
	out, err := command(append([]string{"--server", address}, args...)...).Output()
	check(t, err)
	return out
}

func shardIDs(t *testing.T, address string) (ids []int64) {
	t.Helper()
	var status struct{ Shards []struct{ ID int64 } }
	check(t, json.Unmarshal(run(t, address, "status", "--json"), &status))
	for _, shard := range status.Shards {
		ids = append(ids, shard.ID)
	}
	return ids
}

func connect(t *testing.T, address string, options ...oxia.ClientOption) oxia.SyncClient {
	t.Helper()
	client, err := oxia.NewSyncClient(address, options...)
	check(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}
