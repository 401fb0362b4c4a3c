package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/term"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/netcat"
	"github.com/verbena-rdma/verbena/stream"
)

type catCmd struct {
	Ends ends `embed:""`
}

func (*catCmd) Help() string {
	return `Each side ends its direction at the end of its input, and exits when both directions
are done. The status is 0 only if both sides have written out all that was sent to them.

Examples:

	verbena cat --listen :7471 < /dev/null | tar x
	tar c src | verbena cat storage:7471`
}

func (c *catCmd) Validate() error { return c.Ends.check() }

func (c *catCmd) Run(ctx context.Context, g *globals) error {
	// A closed pipe is then an error to report, here and to the peer.
	signal.Ignore(syscall.SIGPIPE)
	return g.withPD(ctx, func(ctx context.Context, pd *verbena.PD) error {
		conn, err := c.connect(ctx, pd)
		if err != nil {
			return err
		}
		var progress netcat.Progress
		if isTerminal(os.Stderr) && (!isTerminal(os.Stdin) || !isTerminal(os.Stdout)) {
			defer showProgress(&progress, via(pd.Device(), conn.Link()))()
		}
		return netcat.Join(ctx, conn, os.Stdin, os.Stdout, &progress)
	})
}

func (c *catCmd) connect(ctx context.Context, pd *verbena.PD) (*stream.Conn, error) {
	cfg := stream.Config{PD: pd}
	if c.Ends.Listen == "" {
		return cfg.Dial(ctx, string(c.Ends.Address))
	}
	l, err := cfg.Listen(string(c.Ends.Listen))
	if err != nil {
		return nil, err
	}
	defer l.Close()
	announce(l.Addr(), pd.Device())
	return l.AcceptContext(ctx)
}

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

const progressEvery = 250 * time.Millisecond

// showProgress keeps one line up to date on standard error, until stop is called.
func showProgress(p *netcat.Progress, via string) (stop func()) {
	start, shared := time.Now(), isTerminal(os.Stdout)
	draw := func(end string) {
		sent, received := p.Sent.Load(), p.Received.Load()
		if shared && received > 0 {
			return // it would overwrite the data
		}
		rate := float64(sent+received) / time.Since(start).Seconds()
		fmt.Fprintf(os.Stderr, "\r\x1b[Ksent %s, received %s, %s (%s)%s", formatSize(sent), formatSize(received), formatRate(rate), via, end)
	}
	quit, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		for tick := time.Tick(progressEvery); ; {
			select {
			case <-tick:
				draw("")
			case <-quit:
				draw("\n")
				return
			}
		}
	}()
	return func() {
		close(quit)
		<-done
	}
}
