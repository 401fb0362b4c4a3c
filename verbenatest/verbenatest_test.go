package verbenatest_test

import (
	"bytes"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestFaultsComeAndGoOnEachLink(t *testing.T) {
	for _, link := range []verbena.Link{verbena.LinkSHM, verbena.LinkUDP} {
		t.Run(string(link), func(t *testing.T) {
			p := verbenatest.NewPair(t, &verbenatest.Options{Link: link, Faults: verbena.Faults{Drop: 0.05, Seed: 7}})
			conn, local, remote := p.Client.Conn, p.Client.Alloc(1<<20), p.Server.Alloc(1<<20)
			write := func(fill string) (dropped uint64) {
				copy(local.Bytes(), bytes.Repeat([]byte(fill), local.Len()))
				if err := conn.Write(t.Context(), local.Span(), remote.Remote()); err != nil || !bytes.Equal(remote.Bytes(), local.Bytes()) {
					t.Fatalf("the write did not arrive: %v", err)
				}
				counters, err := p.Client.Device.Counters()
				if err != nil {
					t.Fatal(err)
				}
				return counters.Drops.Injected
			}
			for range 8 {
				write("ab")
			}
			p.SetFaults(verbena.Faults{})
			if before, after := write("cde"), write("fg"); before == 0 || after != before || conn.QP().Link() != link {
				t.Errorf("%d packets dropped with faults and %d without, over %q", before, after-before, conn.QP().Link())
			}
		})
	}
}

func TestQPErrorAfter(t *testing.T) {
	p := verbenatest.NewPair(t, &verbenatest.Options{Faults: verbena.Faults{QPErrorAfter: 3}})
	word := p.Server.Alloc(8).Remote()
	for i := range 4 {
		if _, err := p.Client.Conn.FetchAdd(t.Context(), word, 1); (err != nil) != (i == 3) {
			t.Errorf("request %d: %v", i, err)
		}
	}
}

func TestConfigureGivesEachEndItsQueues(t *testing.T) {
	p := verbenatest.NewPair(t, &verbenatest.Options{Configure: func(e *verbenatest.End, cfg *verbena.ConnConfig) {
		cfg.QP.SendCQ, _ = e.Device.NewCQ(verbena.CQConfig{})
	}})
	if a, b := p.Client.Conn.QP().Config().SendCQ, p.Server.Conn.QP().Config().SendCQ; a == nil || b == nil || a == b {
		t.Errorf("the CQs are %p and %p", a, b)
	}
}

func TestCutLink(t *testing.T) {
	p := verbenatest.NewPair(t, &verbenatest.Options{
		Conn: verbena.ConnConfig{Retry: verbena.Retry{Timeout: time.Millisecond}},
	})
	p.SetFaults(verbena.Faults{Down: true})
	if err := p.Client.Conn.Send(t.Context(), []byte("hello")); !errors.Is(err, verbena.StatusRetriesExceeded) {
		t.Fatalf("got %v", err)
	}
}

func TestLoggerHearsWhy(t *testing.T) {
	var log bytes.Buffer
	p := verbenatest.NewPair(t, &verbenatest.Options{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	_, err := p.Client.Conn.FetchAdd(t.Context(), verbena.Remote{Addr: 8, Len: 8, Key: 0x100}, 1)
	_ = errors.Join(p.Client.Device.Close(), p.Server.Device.Close())
	if !errors.Is(err, verbena.StatusRemoteAccess) || !strings.Contains(log.String(), "key") {
		t.Errorf("got %v, and the log says %q", err, log.String())
	}
}

func TestFaultsFromTheEnvironment(t *testing.T) {
	t.Setenv("VERBENA_FAULTS", "qperror=1")
	p := verbenatest.NewPair(t, nil)
	if first, second := p.Client.Conn.Send(t.Context(), nil), p.Client.Conn.Send(t.Context(), nil); first != nil || second == nil {
		t.Errorf("got %v, then %v", first, second)
	}
}
