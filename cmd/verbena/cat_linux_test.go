package main

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

func noise(seed byte, n int64) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{seed}), n) }

func TestCatCarriesGoSourceTree(t *testing.T) {
	tarPath := testenv.Program(t, "tar", "tar")
	root := strings.TrimSpace(string(must(exec.Command(testenv.Program(t, "go", "golang-go"), "env", "GOROOT").Output())))
	eachLink(t, func(t *testing.T, link string) {
		sent, received := sha256.New(), sha256.New()
		server := command(t, link, "cat")
		server.Stdout = received
		client := command(t, link, "cat", server.listen())
		tar := exec.CommandContext(t.Context(), tarPath, "c", "-h", "-C", root, "src")
		client.Stdin = io.TeeReader(must(tar.StdoutPipe()), sent)
		if err := tar.Start(); err != nil {
			t.Fatal(err)
		}
		client.exits(0, "^$")
		server.exits(0, "^$")
		if err := tar.Wait(); err != nil || !bytes.Equal(sent.Sum(nil), received.Sum(nil)) {
			t.Errorf("sent %x and received %x; tar: %v", sent.Sum(nil), received.Sum(nil), err)
		}
	})
}

func TestCatBothWays(t *testing.T) {
	eachLink(t, func(t *testing.T, link string) {
		for _, c := range []struct {
			up, down int64
			faults   string
		}{{0, 0, ""}, {1, 0, ""}, {5<<20 + 1, 3<<20 - 1, ""}, {1 << 20, 1 << 20, "drop=0.02, reorder=0.02, seed=7"}} {
			server := command(t, link, "cat")
			server.Stdin, server.Env = noise(1, c.down), append(server.Env, "VERBENA_FAULTS="+c.faults)
			client := command(t, link, "cat", server.listen())
			client.Stdin, client.Env = noise(2, c.up), append(client.Env, "VERBENA_FAULTS="+c.faults)
			down, up := client.exits(0, "").stdout.Bytes(), server.exits(0, "").stdout.Bytes()
			if !bytes.Equal(up, must(io.ReadAll(noise(2, c.up)))) || !bytes.Equal(down, must(io.ReadAll(noise(1, c.down)))) {
				t.Errorf("%+v: %d bytes went up and %d down, or not the right ones", c, len(up), len(down))
			}
		}
	})
}

func pipe(t *testing.T) (r, w *os.File) {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { r.Close(); w.Close() })
	return r, w
}

func TestCatFailsAtBothEnds(t *testing.T) {
	eachLink(t, func(t *testing.T, link string) {
		// So little is sent that it is all in the receiver's memory before that fails.
		gone, closedPipe := pipe(t)
		gone.Close()
		full := must(os.OpenFile("/dev/full", os.O_WRONLY, 0))
		defer full.Close()
		for cause, out := range map[string]*os.File{"no space": full, "broken pipe": closedPipe} {
			server := command(t, link, "cat")
			server.Stdout = out
			client := command(t, link, "cat", server.listen())
			client.Stdin = strings.NewReader("hello")
			client.exits(1, "failed")
			server.exits(1, "output failed.*"+cause)
		}

		directory := must(os.Open(t.TempDir()))
		defer directory.Close()
		server := command(t, link, "cat")
		client := command(t, link, "cat", server.listen())
		client.Stdin = directory
		client.exits(1, "input failed")
		server.exits(1, "failed")
	})
}

// midTransfer returns a sender that waits for more input, and the receiver of its first bytes.
func midTransfer(t *testing.T, link string) (sender, receiver *process) {
	in, feed := pipe(t)
	arrived, out := pipe(t)
	receiver = command(t, link, "cat")
	receiver.Stdout = out
	sender = command(t, link, "cat", receiver.listen())
	sender.Stdin = in
	sender.start()
	out.Close()
	must(feed.WriteString("hello"))
	must(io.ReadFull(arrived, make([]byte, 5)))
	return sender, receiver
}

func TestCatLosesItsPeer(t *testing.T) {
	eachLink(t, func(t *testing.T, link string) {
		t.Parallel()
		sender, receiver := midTransfer(t, link)
		sender.kill()
		receiver.exits(1, "failed")

		sender, receiver = midTransfer(t, link)
		receiver.kill()
		sender.exits(1, "failed")

		sender, receiver = midTransfer(t, link)
		if err := sender.Process.Signal(os.Interrupt); err != nil {
			t.Fatal(err)
		}
		sender.exits(1, "interrupt")
		receiver.exits(1, "disconnected")
	})
}

func TestCatShowsProgressOnATerminal(t *testing.T) {
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	if err != nil {
		testenv.Missing(t, "pseudo-terminals")
	}
	defer screen.Close()
	if err := unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0); err != nil {
		t.Fatal(err)
	}
	terminal := must(os.OpenFile(fmt.Sprint("/dev/pts/", must(unix.IoctlGetInt(int(screen.Fd()), unix.TIOCGPTN))), os.O_RDWR|syscall.O_NOCTTY, 0))
	server := command(t, "shm", "cat")
	client := command(t, "shm", "cat", server.listen())
	client.Stdin, client.Stderr = noise(1, 3<<20), terminal
	client.exits(0, "^$")
	server.exits(0, "")
	terminal.Close()
	// The end of a terminal's output is an error.
	if shown, _ := io.ReadAll(screen); !bytes.Contains(shown, []byte("sent 3 MiB, received 0 B")) {
		t.Errorf("the terminal shows %q", shown)
	}
}
