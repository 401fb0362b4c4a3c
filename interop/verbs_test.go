//go:build linux && interop

package interop

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	v "github.com/verbena-rdma/verbena"
)

// A queue is a QP with one CQ.
type queue struct {
	*peer
	qp *v.QP
	cq *v.CQ
}

func (p *peer) queue(typ v.QPType) queue {
	p.open(v.Options{})
	cq, err := p.pd.Device().NewCQ(v.CQConfig{})
	p.ok(err)
	qp, err := p.pd.NewQP(v.QPConfig{Type: typ, SendCQ: cq})
	p.ok(err)
	if typ == v.UD {
		p.ok(qp.Activate(v.DefaultQKey))
		return queue{p, qp, cq}
	}
	local, err := qp.Endpoint(p.mine)
	p.ok(err)
	local.PSN = 1<<24 - 2
	p.ok(qp.Connect(local, swap(p, local), v.Retry{}))
	return queue{p, qp, cq}
}

func (q queue) next() v.Completion {
	q.Helper()
	var c [1]v.Completion
	_, err := q.cq.Wait(q.ctx, c[:])
	q.ok(errors.Join(err, c[0].Err()))
	return c[0]
}

func (q queue) post(reqs ...v.Request) {
	_, err := q.qp.Post(reqs)
	q.ok(err)
}

func (q queue) expect(size int) *v.Region {
	m := q.region(make([]byte, size))
	_, err := q.qp.PostRecv([]v.Receive{{Local: m.Span()}})
	q.ok(err)
	return m
}

func TestSendWaitsForAReceive(t *testing.T) {
	bothWays(t, false, func(p *peer) {
		q := p.queue(v.RC)
		if p.sync(); p.leads {
			q.post(v.Request{Op: v.OpSend, Local: p.region(pattern(1, 5000)).Span()})
			p.sync()
			q.next()
			return
		}
		p.sync()
		time.Sleep(100 * time.Millisecond)
		m := q.expect(5000)
		p.same("message", m.Bytes()[:q.next().Len], pattern(1, 5000))
	})
}

func TestUC(t *testing.T) {
	bothWays(t, true, func(p *peer) {
		q := p.queue(v.UC)
		for _, size := range []int{3, 5000} {
			if p.leads {
				remote, data := swap(p, v.Remote{}), p.region(pattern(1, size))
				q.post(v.Request{Op: v.OpWrite, Local: data.Span(), Remote: remote, Unsignaled: true},
					v.Request{Op: v.OpSendImm, Local: data.Span(), Imm: 7})
				q.next()
				continue
			}
			message, target := q.expect(size), p.region(make([]byte, size))
			swap(p, target.Remote())
			if c := q.next(); c.Imm != 7 || c.Len != size {
				p.Fatalf("got %+v", c)
			}
			p.same("send", message.Bytes(), pattern(1, size))
			p.same("write", target.Bytes(), pattern(1, size))
		}
	})
}

func TestUDThroughSIDR(t *testing.T) {
	bothWays(t, true, func(p *peer) {
		const size = 1024
		q := p.queue(v.UD)
		in := q.expect(v.GRHSize + size)
		send := func(seed int, to *v.Destination) {
			q.post(v.Request{Op: v.OpSendImm, Imm: 7, Local: p.region(pattern(seed, size)).Span(), To: to, Unsignaled: true})
		}
		receive := func(seed int) v.Completion {
			c := q.next()
			if c.Flags != v.HasGRH|v.HasImm || c.Imm != 7 {
				p.Fatalf("got %+v", c)
			}
			p.same("datagram", in.Bytes()[v.GRHSize:c.Len], pattern(seed, size))
			return c
		}
		if !p.leads {
			service, err := q.qp.Announce(netip.AddrPortFrom(p.mine, 0).String(), pattern(3, 136))
			p.ok(err)
			swap(p, service.Addr())
			to, err := p.pd.NewReply(receive(1), in.Bytes(), v.DefaultQKey)
			p.ok(err)
			send(2, to)
			return
		}
		at := swap(p, netip.AddrPort{})
		to, data, err := p.pd.Resolve(p.ctx, at.String(), nil)
		p.ok(err)
		p.same("the service's data", data, pattern(3, 136))
		send(1, to)
		if c := receive(2); c.SourceQPN != to.QPN {
			p.Errorf("QP %d answered for QP %d", c.SourceQPN, to.QPN)
		}
		_, _, err = p.pd.Resolve(p.ctx, netip.AddrPortFrom(at.Addr(), 9).String(), nil)
		p.is(err, v.ErrNoListener)
	})
}

func TestMulticast(t *testing.T) {
	bothWays(t, false, func(p *peer) {
		q := p.queue(v.UD)
		group, err := q.qp.Join(p.ctx, netip.MustParseAddr("239.1.2.3"), p.mine)
		p.ok(err)
		in := q.expect(v.GRHSize + 100)
		if p.sync(); p.leads {
			q.post(v.Request{Op: v.OpSend, Local: p.region(pattern(1, 100)).Span(), To: group, Unsignaled: true})
		}
		p.same("datagram", in.Bytes()[v.GRHSize:q.next().Len], pattern(1, 100))
	})
}
