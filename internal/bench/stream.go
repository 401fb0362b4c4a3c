package bench

import (
	"context"

	"io"
	"net"
	"time"

	"github.com/verbena-rdma/verbena/stream"
)

// compareEvery is how often a stream's message is compared in full while the clock runs.
const compareEvery = 64

// A pipe is a lane over a stream. A round ends with one byte that is not the
// next message's first, and the server answers when it has read that far.
type pipe struct {
	layout
	conn            *stream.Conn
	pattern         pattern
	source, target  []byte
	leads, pingPong bool
	first           uint64
	next            cursor
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

func (r *run) listenStream(address string) (port uint16, err error) {
	if r.streams, err = (stream.Config{PD: r.pd}).Listen(address); err != nil {
		return 0, err
	}
	r.owned = append(r.owned, r.streams)
	return uint16(r.streams.Addr().(*net.TCPAddr).Port), nil
}

func (r *run) newStream(ctx context.Context, pat pattern) (_ lane, err error) {
	p := &pipe{layout: newLayout(r.Size, 1, r.WorkingSet), pattern: pat, leads: r.leads(), pingPong: r.Latency}
	if p.leads {
		p.conn, err = stream.Config{PD: r.pd}.Dial(ctx, r.server.String())
	} else {
		p.conn, err = r.streams.AcceptContext(ctx)
	}
	if err != nil {
		return nil, err
	}
	r.owned = append(r.owned, closerFunc(p.conn.Abort))
	p.source = make([]byte, p.sourceLen())
	pat.fill(p.source, 0)
	if !p.leads || p.pingPong {
		p.target = make([]byte, p.targetLen())
	}
	return p, nil
}

func (p *pipe) message(c *cursor) []byte { return p.source[c.from():][:p.size] }

func (p *pipe) lead(ctx context.Context, pc pace) (count uint64, took time.Duration, err error) {
	defer context.AfterFunc(ctx, func() { _ = p.conn.Abort() })()
	least, between := p.next.n+1, uint64(min(max(batchBytes/p.size, 1), maxBatch))
	if pc.warmUp {
		least = p.next.n + uint64(p.slots)
	}
	start := time.Now()
	for last := time.Duration(0); last < pc.time || p.next.n < least; p.advance(&p.next) {
		if _, err := p.conn.Write(p.message(&p.next)); err != nil {
			return 0, 0, err
		}
		if p.pingPong {
			if _, err := p.read(); err != nil {
				return 0, 0, err
			}
			now := time.Since(start)
			pc.samples.add(now - last)
			last = now
		} else if p.next.n%between == 0 {
			last = time.Since(start)
		}
	}
	mark := []byte{^p.message(&p.next)[0]}
	if _, err = p.conn.Write(mark); err == nil {
		_, err = io.ReadFull(p.conn, mark)
	}
	return p.next.n - p.first, time.Since(start), err
}

func (p *pipe) follow(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { _ = p.conn.Abort() })()
	for ; ; p.advance(&p.next) {
		marked, err := p.read()
		if err != nil {
			return err
		}
		if marked {
			_, err = p.conn.Write([]byte{0})
			return err
		}
		if p.pingPong {
			if _, err := p.conn.Write(p.message(&p.next)); err != nil {
				return err
			}
		}
	}
}

// read reads and checks the next message, unless the mark comes in its place.
func (p *pipe) read() (marked bool, err error) {
	got, want := p.target[p.next.to:][:p.size], p.message(&p.next)
	before := got[0]
	n, err := io.ReadAtLeast(p.conn, got, 1)
	if !p.leads && n == 1 && got[0] == ^want[0] {
		got[0] = before
		return true, nil
	}
	if err == nil && n < len(got) {
		_, err = io.ReadFull(p.conn, got[n:])
	}
	if err == nil && (p.size < 8 || p.next.n%compareEvery == 0 || !p.pattern.stamped(got, p.next.from())) {
		err = same(p.next.n, got, want, 0)
	}
	return false, err
}

func (p *pipe) check(count uint64) (err error) {
	if p.next.n != p.first+count {
		return miscount(p.next.n-p.first, count)
	}
	p.first = p.next.n
	for c := p.at(p.first - min(count, uint64(p.slots))); p.target != nil && c.n < p.first && err == nil; p.advance(&c) {
		got := p.target[c.to:][:p.size]
		err = same(c.n, got, p.message(&c), 0)
		clear(got)
	}
	return err
}
