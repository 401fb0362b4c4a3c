package stream

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/link/faults"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

func TestConn(t *testing.T) {
	eachLink(t, func(t *testing.T, r *rig) {
		nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
			a, b, err := r.connect()
			return a, b, func() { a.Close(); b.Close() }, err
		})
	})
}

func noise(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

// anySize returns sizes from 1 byte to 1 MiB, with small ones as likely as large.
func anySize(rng *rand.Rand) int { return 1 + rng.IntN(1<<rng.IntN(21)) }

// exchange sends size bytes each way at once, in pieces of any size.
func exchange(t *testing.T, a, b *Conn, size int) {
	var wg sync.WaitGroup
	for i, ends := range [][2]*Conn{{a, b}, {b, a}} {
		want := noise(byte(i), size)
		wg.Go(func() {
			rng, buf := rand.New(rand.NewPCG(1, uint64(i))), make([]byte, 1<<20)
			for rest := want; len(rest) > 0; {
				n := copy(buf[:anySize(rng)], rest)
				if _, err := ends[0].Write(buf[:n]); err != nil {
					t.Error(err)
					return
				}
				clear(buf[:n]) // it is ours again
				rest = rest[n:]
			}
			wantErr(t, ends[0].CloseWrite(), nil)
		})
		wg.Go(func() {
			rng, buf := rand.New(rand.NewPCG(2, uint64(i))), make([]byte, 1<<20)
			for rest := want; ; {
				n, err := ends[1].Read(buf[:anySize(rng)])
				if !bytes.HasPrefix(rest, buf[:n]) || err != nil && (!errors.Is(err, io.EOF) || len(rest) > 0) {
					t.Errorf("wrong bytes or early end at %d: %v", size-len(rest), err)
					_ = ends[1].Abort()
					return
				}
				if rest = rest[n:]; err != nil {
					return
				}
			}
		})
	}
	wg.Wait()
	wantErr(t, errors.Join(a.Close(), b.Close()), nil)
}

func TestBothWaysAtOnce(t *testing.T) {
	eachLink(t, func(t *testing.T, r *rig) {
		a, b := r.pair(t)
		exchange(t, a, b, min(16<<20, 500*a.window))
	})
}

func TestBadNetwork(t *testing.T) {
	for seed := range uint64(3) {
		simulate(t, func(t *testing.T, r *rig, network *sim.Network) {
			network.SetFaults(faults.Config{Drop: 0.1, Duplicate: 0.1, Reorder: 0.1, Seed: seed})
			a, b := r.pair(t)
			exchange(t, a, b, 1<<20)
		})
	}
}

// Pauses around the spin time make each side fall asleep just as the other acts.
func TestNoWakeUpIsLost(t *testing.T) {
	eachLink(t, func(t *testing.T, r *rig) {
		a, b := r.pair(t)
		go func() { _, _ = io.Copy(b, b) }()
		wantErr(t, a.SetDeadline(time.Now().Add(time.Minute)), nil)
		rng, got := rand.New(rand.NewPCG(3, 4)), make([]byte, 1)
		for i := range 1000 {
			for pause, start := time.Duration(rng.Int64N(int64(3*spinTime))), time.Now(); time.Since(start) < pause; {
			}
			must(a.Write([]byte{byte(i)}))
			if must(a.Read(got)); got[0] != byte(i) {
				t.Fatalf("echo %d is %d", i, got[0])
			}
		}
	})
}

// RNR NAKs would be fatal on iWARP.
func TestSmallWritesNeverOutrunReceives(t *testing.T) {
	eachLink(t, func(t *testing.T, r *rig) {
		a, b := r.pair(t)
		want := noise(5, 4000)
		for i := range want {
			must(a.Write(want[i : i+1]))
		}
		wantErr(t, a.Close(), nil)
		if got := must(io.ReadAll(b)); !bytes.Equal(got, want) {
			t.Errorf("got %d bytes, or wrong ones", len(got))
		}
		if n := must(r.server.PD.Device().Counters()).NAKsSent.NotReady; n != 0 {
			t.Errorf("%d notices found no receive", n)
		}
	})
}

func TestEnds(t *testing.T) {
	eachLink(t, func(t *testing.T, r *rig) {
		a, b := r.pair(t)
		wantErr(t, a.CloseWrite(), nil)
		_, err := a.Write([]byte("x"))
		wantErr(t, err, syscall.EPIPE)
		must(io.ReadAll(b))
		must(b.Write([]byte("answer")))
		wantErr(t, b.Close(), nil)
		wantErr(t, b.Close(), nil)
		if got := must(io.ReadAll(a)); string(got) != "answer" {
			t.Errorf("read %q", got)
		}
		_, err = b.Read(make([]byte, 1))
		wantErr(t, err, net.ErrClosed)
		wantErr(t, a.Close(), nil)

		a, b = r.pair(t)
		wantErr(t, a.Abort(), nil)
		_, err = io.ReadAll(b)
		wantErr(t, err, verbena.ErrDisconnected)
		wantErr(t, b.Close(), verbena.ErrDisconnected)
	})
}

func TestWindowHoldsWriterBack(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig, _ *sim.Network) {
		a, b := r.pair(t)
		want := noise(6, 3*a.window)
		wantErr(t, a.SetWriteDeadline(time.Now().Add(time.Hour)), nil)
		n, err := a.Write(want)
		if wantErr(t, err, os.ErrDeadlineExceeded); n != a.window {
			t.Errorf("wrote %d bytes into a window of %d", n, a.window)
		}
		wantErr(t, a.Close(), nil)
		if got := must(io.ReadAll(b)); !bytes.Equal(got, want[:n]) {
			t.Errorf("got %d bytes, or wrong ones", len(got))
		}
		_, err = b.Write(want)
		wantErr(t, err, verbena.ErrDisconnected)
	})
}

func TestClosingThePD(t *testing.T) {
	eachLink(t, func(t *testing.T, r *rig) {
		a, b := r.pair(t)
		var wg sync.WaitGroup
		wg.Go(func() {
			for buf := make([]byte, 1<<18); ; {
				if _, err := a.Write(buf); err != nil {
					return
				}
			}
		})
		must(io.CopyN(io.Discard, b, 1<<20))
		wg.Go(func() { wantErr(t, r.server.PD.Close(), nil) })
		if _, err := io.Copy(io.Discard, b); err == nil {
			t.Error("read to an orderly end")
		}
		wg.Wait()
		_, err := r.Accept()
		wantErr(t, err, net.ErrClosed)
	})
}

func TestHTTP(t *testing.T) {
	for _, mode := range []string{"plain", "tls", "h2"} {
		t.Run(mode, func(t *testing.T) {
			eachLink(t, func(t *testing.T, r *rig) { testHTTP(t, r, mode) })
		})
	}
}

func testHTTP(t *testing.T, r *rig, mode string) {
	server := &httptest.Server{Listener: r, EnableHTTP2: mode == "h2", Config: &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			_, _ = w.Write(must(io.ReadAll(req.Body)))
		}),
	}}
	if mode == "plain" {
		server.Start()
	} else {
		server.StartTLS()
	}
	defer server.Close()
	transport := server.Client().Transport.(*http.Transport)
	transport.DialContext = r.client.DialContext
	if transport.TLSClientConfig != nil {
		transport.TLSClientConfig.ServerName, transport.TLSClientConfig.MinVersion = "example.com", tls.VersionTLS13
	}
	var wg sync.WaitGroup
	for i := range 4 {
		wg.Go(func() {
			for _, size := range []int{0, 1, 70000, 300000} {
				want := noise(byte(i), size)
				resp, err := server.Client().Post(server.URL, "application/octet-stream", bytes.NewReader(want))
				if err != nil {
					t.Error(err)
					return
				}
				got, err := io.ReadAll(resp.Body)
				resp.Body.Close()
				if err != nil || !bytes.Equal(got, want) || (resp.ProtoMajor == 2) != (mode == "h2") {
					t.Errorf("%s gave %d bytes of %d: %v", resp.Proto, len(got), size, err)
				}
			}
		})
	}
	wg.Wait()
}

func TestDefaultDevice(t *testing.T) {
	addr := testenv.Loopback()
	t.Setenv("VERBENA_DEVICE", verbena.Software)
	t.Setenv("VERBENA_ADDR", addr.String())
	_, err := Dial(t.Context(), fmt.Sprint(addr, ":1"))
	wantErr(t, err, verbena.ErrNoListener)
	_, err = Config{Window: 1}.Listen(":0")
	wantErr(t, err, verbena.ErrInvalid)

	r := newRig(t, Config{}, Config{}, addr)
	a, b := r.pair(t)
	must(r.client.Dial(t.Context(), r.Addr().String())).Close() // never accepted
	wantErr(t, r.Close(), nil)
	exchange(t, a, b, 1000)
	if shared.users != 0 || shared.pd != nil {
		t.Errorf("the default device still has %d users", shared.users)
	}
}
