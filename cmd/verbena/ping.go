package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/rping"
)

type pingCmd struct {
	Ends  ends  `embed:""`
	Count count `short:"c" placeholder:"N" help:"Make N pings without a pause. By default: one a second until interrupted."`
	Size  *size `placeholder:"SIZE" help:"Bytes in a ping, 64 by default. An rping server needs as much with -S."`
}

func (*pingCmd) Help() string {
	return `A ping is four sends, a read and a write, and its echo is checked. Either side may be
rdma-core's rping, whose port is 7174.

Examples:

	verbena ping --listen :7174       # or: rping -s
	verbena ping -c 3 storage:7174    # or: rping -c -a storage -C 3 -V`
}

func (c *pingCmd) Validate() error {
	switch {
	case c.Ends.Listen != "" && (c.Count != 0 || c.Size != nil):
		return errors.New("the client chooses --count and --size")
	case c.Size != nil && (*c.Size < rping.MinSize || *c.Size > rping.MaxSize):
		return fmt.Errorf("--size must be from %d to %d", rping.MinSize, rping.MaxSize)
	}
	return c.Ends.check()
}

func (c *pingCmd) Run(ctx context.Context, g *globals) error {
	if c.Ends.Listen != "" {
		return g.withPD(ctx, c.serve)
	}
	return g.withPD(ctx, c.ping)
}

func (c *pingCmd) serve(ctx context.Context, pd *verbena.PD) error {
	l, err := pd.Listen(string(c.Ends.Listen))
	if err != nil {
		return err
	}
	announce(l.Addr(), pd.Device())
	conn, err := l.Accept(ctx, rping.ConnConfig())
	if err != nil {
		return err
	}
	l.Close()
	how := via(pd.Device(), conn.QP().Link())
	pings, err := rping.Serve(ctx, conn)
	fmt.Printf("answered %s from %v (%s)\n", plural(pings, "ping"), conn.RemoteAddr(), how)
	return err
}

func (c *pingCmd) ping(ctx context.Context, pd *verbena.PD) error {
	conn, err := pd.Dial(ctx, string(c.Ends.Address), rping.ConnConfig())
	if err != nil {
		return err
	}
	bytes := rping.DefaultSize
	if c.Size != nil {
		bytes = int(*c.Size)
	}
	client, err := rping.NewClient(conn, bytes)
	if err != nil {
		return err
	}
	fmt.Printf("connected to %v (%s)\n", conn.RemoteAddr(), via(pd.Device(), conn.QP().Link()))
	var times pingTimes
	defer times.print()
	for c.Count == 0 || times.n < int(c.Count) {
		took, err := client.Ping(ctx)
		if err != nil {
			return fmt.Errorf("ping %d: %w", times.n+1, err)
		}
		times.add(took)
		fmt.Printf("%d bytes from %v: seq=%d time=%s\n", bytes, conn.RemoteAddr(), times.n, formatNanos(int64(took)))
		if c.Count == 0 && !pause(ctx, time.Second) {
			break
		}
	}
	return nil
}

// pause sleeps, and reports whether ctx outlasted that.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

type pingTimes struct {
	n                int
	least, most, sum time.Duration
}

func (t *pingTimes) add(d time.Duration) {
	if t.n++; t.n == 1 {
		t.least = d
	}
	t.least, t.most, t.sum = min(t.least, d), max(t.most, d), t.sum+d
}

func (t *pingTimes) print() {
	if t.n > 0 {
		fmt.Printf("%s verified: min %s, mean %s, max %s\n", plural(t.n, "ping"),
			formatNanos(int64(t.least)), formatNanos(int64(t.sum)/int64(t.n)), formatNanos(int64(t.most)))
	}
}
