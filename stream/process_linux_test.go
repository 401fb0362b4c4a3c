package stream

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

const peerVariable = "STREAM_TEST_PEER"

func TestMain(m *testing.M) {
	if address := os.Getenv(peerVariable); address != "" {
		peerProcess(address)
		return
	}
	goleak.VerifyTestMain(m)
}

// peerProcess dials, and learns the size of its reads. It echoes small ones, and
// otherwise answers with the number of bytes once they end.
func peerProcess(address string) {
	c := must(Dial(context.Background(), address))
	defer c.Close()
	var size uint32
	if binary.Read(c, binary.LittleEndian, &size) != nil {
		return
	}
	buf, total := make([]byte, size), uint64(0)
	for n, err := c.Read(buf); err == nil; n, err = c.Read(buf) {
		if total += uint64(n); size <= 64 {
			must(c.Write(buf[:n]))
		}
	}
	_ = binary.Write(c, binary.LittleEndian, total)
}

func startPeer(t testing.TB, link verbena.Link, size int) (*Conn, *os.Process) {
	at := testenv.Loopback()
	r := newRig(t, Config{}, Config{PD: openAt(t, at, verbena.Options{Link: link})}, at)
	own := testenv.Loopback()
	cmd := exec.CommandContext(t.Context(), must(os.Executable()))
	cmd.Env = append(os.Environ(), peerVariable+"="+r.Addr().String(), "VERBENA_LINK="+string(link), "VERBENA_ADDR="+own.String())
	cmd.Stderr = os.Stderr
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	c := must(r.AcceptContext(ctx))
	t.Cleanup(func() { _ = c.Abort() })
	wantErr(t, binary.Write(c, binary.LittleEndian, uint32(size)), nil)
	return c, cmd.Process
}

var processLinks = []verbena.Link{verbena.LinkSHM, verbena.LinkUDP}

func TestKilledPeer(t *testing.T) {
	for _, link := range processLinks {
		t.Run(string(link), func(t *testing.T) {
			t.Parallel()
			c, peer := startPeer(t, link, 8)
			must(c.Write([]byte("ping")))
			must(c.Read(make([]byte, 1)))
			wantErr(t, peer.Kill(), nil)
			wantErr(t, c.SetReadDeadline(time.Now().Add(15*time.Second)), nil)
			got, err := io.ReadAll(c)
			if string(got) != "ing" || err == nil || os.IsTimeout(err) {
				t.Errorf("read %q, then %v", got, err)
			}
		})
	}
}

func TestDeadlineWithStoppedPeer(t *testing.T) {
	c, peer := startPeer(t, verbena.LinkSHM, 1<<20)
	buf := make([]byte, 4*softwareWindow)
	total := must(c.Write(buf))
	wantErr(t, peer.Signal(syscall.SIGSTOP), nil)
	var err error
	for wantErr(t, c.SetWriteDeadline(time.Now().Add(100*time.Millisecond)), nil); err == nil; {
		var n int
		n, err = c.Write(buf)
		total += n
	}
	wantErr(t, err, os.ErrDeadlineExceeded)
	wantErr(t, peer.Signal(syscall.SIGCONT), nil)
	checkTotal(t, c, total)
}

func checkTotal(t testing.TB, c *Conn, want int) {
	var got uint64
	wantErr(t, c.CloseWrite(), nil)
	if err := binary.Read(c, binary.LittleEndian, &got); err != nil || got != uint64(want) {
		t.Errorf("the peer read %d bytes of %d: %v", got, want, err)
	}
}

func BenchmarkBulk(b *testing.B) {
	for _, link := range processLinks {
		for _, size := range []int{1 << 10, 32 << 10, 64 << 10, 128 << 10, 1 << 20} {
			b.Run(fmt.Sprintf("%s/%dk", link, size>>10), func(b *testing.B) {
				c, _ := startPeer(b, link, size)
				buf := noise(0, size)
				b.SetBytes(int64(size))
				b.ReportAllocs()
				b.ResetTimer()
				for range b.N {
					must(c.Write(buf))
				}
				checkTotal(b, c, b.N*size)
				b.StopTimer()
				c.mu.Lock()
				defer c.mu.Unlock()
				b.ReportMetric(float64(c.noticesSent+c.noticesTaken)/float64(b.N), "notices/op")
			})
		}
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	for _, link := range processLinks {
		b.Run(string(link), func(b *testing.B) {
			c, _ := startPeer(b, link, 8)
			buf := make([]byte, 8)
			b.ReportAllocs()
			for b.Loop() {
				must(c.Write(buf))
				must(io.ReadFull(c, buf))
			}
		})
	}
}
