//go:build linux

package conformance

import (
	"bytes"
	"io"
	"runtime"
	"slices"
	"syscall"
	"testing"

	v "github.com/verbena-rdma/verbena"
)

func TestRegisterOneBuffer(t *testing.T) {
	each(t, func(r *rig) {
		m := must(r.a.pd.Alloc(10_000, v.LocalWrite))
		r.same("allocated memory", m.Bytes(), make([]byte, 10_000))

		a, _ := r.rc()
		readOnly, there := r.mapFile(10_000, syscall.PROT_READ), r.b.heap(10_000, everything)
		r.is(failed(r.a.pd.Register(readOnly, v.LocalWrite)), v.ErrBadMemory)
		m = must(r.a.pd.Register(readOnly, 0))
		a.do(v.Request{Op: v.OpWrite, Local: m.Span(), Remote: there.Remote()})
		r.same("a read-only file", there.Bytes(), readOnly)
		check(m.Close())
		check(m.Close())
		r.is(failed(r.a.pd.Register(r.mapFile(4096, syscall.PROT_NONE), 0)), v.ErrBadMemory)
	})
}

func TestRegisterVector(t *testing.T) {
	each(t, func(r *rig) {
		most := r.Limits.RegionBuffers
		tooMany := slices.Repeat([][]byte{make([]byte, 8)}, most+1)
		r.limit(failed(r.b.pd.RegisterVector(tooMany, everything)), v.ErrLimit, "RegionBuffers", most)
		r.is(failed(r.b.pd.RegisterVector(nil, everything)), v.ErrInvalid)

		a, b := r.rc()
		bufs := [][]byte{r.pattern(5001), r.pattern(1), r.pattern(4096), r.pattern(777)}[:min(4, most)]
		vector := must(r.b.pd.RegisterVector(bufs, everything))
		equal(r, "the length", vector.Len(), len(slices.Concat(bufs...)))
		here := r.a.heap(vector.Len(), v.LocalWrite)
		a.do(v.Request{Op: v.OpWrite, Local: here.Span(), Remote: vector.Remote()})
		r.same("write", slices.Concat(bufs...), here.Bytes())
		clear(here.Bytes())
		a.do(v.Request{Op: v.OpRead, Local: here.Slice(10, here.Len()), Remote: vector.Remote().Slice(10, here.Len())})
		r.same("read", here.Bytes()[10:], slices.Concat(bufs...)[10:])
		a.postRecv(1, here.Span())
		b.do(v.Request{Op: v.OpSend, Local: vector.Span()})
		a.received(1)
		r.same("send", here.Bytes(), slices.Concat(bufs...))
	})
}

func TestRegisterByAttributes(t *testing.T) {
	each(t, func(r *rig) {
		for name, cfg := range map[string]v.RegionConfig{
			"zero-based": {Access: everything | v.ZeroBased},
			"address":    {Access: everything, Addr: 0x7700_0000_0018},
			"key":        {Access: everything, Key: 0x123456},
			"relaxed":    {Access: everything | v.RelaxedOrdering},
		} {
			r.run(name, func(r *rig) {
				cfg.Size, cfg.Value = 9000, name
				there, err := r.b.pd.NewRegion(cfg)
				if name == "key" && !r.Features.ChosenKey || (name == "zero-based" || name == "address") && !r.Features.ChosenAddress {
					r.unsupported(err)
					return
				}
				check(err)
				equal(r, "the value", there.Value(), any(name))
				switch name {
				case "zero-based", "address":
					equal(r, "the address", there.Remote().Addr, cfg.Addr)
				case "key":
					equal(r, "the key", there.Remote().Key, cfg.Key)
					r.is(failed(r.b.pd.NewRegion(cfg)), v.ErrKeyInUse)
				}
				a, b := r.rc()
				here := r.a.heap(9000, everything)
				for _, op := range dataOps {
					r.transfer(a, b, op, here, there, 8000)
					r.transfer(b, a, op, there, here, 8000)
				}
			})
		}
	})
}

func TestReregister(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.Reregister, "re-registration")
		r.lossless()
		here, there := r.a.heap(3000, v.LocalWrite), r.b.heap(3000, v.RemoteRead)
		write := func() v.Request { return v.Request{Op: v.OpWrite, Local: here.Span(), Remote: there.Remote()} }
		a, b := r.rc()

		check(there.Reregister(nil, v.RegionConfig{Access: v.RemoteWrite}))
		a.do(write())
		r.same("with new rights", there.Bytes(), here.Bytes())

		old, moved := there.Bytes(), make([]byte, 4000)
		clear(old)
		check(there.Reregister(nil, v.RegionConfig{Access: v.RemoteWrite, Buffers: [][]byte{moved}}))
		a.do(write())
		r.same("the new buffer", moved[:3000], here.Bytes())
		r.same("the old buffer", old, make([]byte, 3000))

		b.postRecv(1, there.Span())
		r.is(there.Reregister(nil, v.RegionConfig{}), v.ErrBusy)
		a.do(v.Request{Op: v.OpSend})
		b.received(1)
		unmapped := [][]byte{r.mapFile(4096, syscall.PROT_NONE)}
		r.is(there.Reregister(nil, v.RegionConfig{Access: v.RemoteWrite, Buffers: unmapped}), v.ErrBadMemory)
		a.do(write()) // a refusal changes nothing

		other := r.b.otherPD()
		check(there.Reregister(other.pd, v.RegionConfig{Access: v.RemoteWrite}))
		a.do(write(), v.StatusRemoteAccess)
		check(r.b.pd.Close())
		if r.a.pd == r.b.pd {
			r.a = r.a.otherPD()
			here = r.a.heap(3000, 0)
		}
		a, _ = r.wire(r.a.newEnd(v.QPConfig{}), other.newEnd(v.QPConfig{}), wiring{})
		clear(moved)
		a.do(write())
		r.same("in the new PD", moved[:3000], here.Bytes())
	})
}

func TestRegionOutlivesItsRequests(t *testing.T) {
	each(t, func(r *rig) {
		for _, m := range memories[:2] {
			a, b := r.rc()
			out, in := m.make(r.a, 100_000, 0), r.b.heap(100_000, v.LocalWrite)
			want, got, span := bytes.Clone(out.Bytes()), in.Bytes(), out.Span()
			a.post(v.Request{ID: 1, Op: v.OpSend, Local: span}) // waits for a receive
			check(out.Close())
			r.is(a.refuse(v.Request{Op: v.OpSend, Local: span}), v.ErrClosed)
			runtime.GC()
			b.postRecv(2, in.Span())
			check(in.Close())
			a.sent(1)
			b.received(2)
			r.same("message", got, want)
		}
	})
}

func TestCloseInAnyOrder(t *testing.T) {
	each(t, func(r *rig) {
		for first := range 5 {
			s := r.open()
			a, b := r.wire(s.newEnd(v.QPConfig{}), r.b.newEnd(v.QPConfig{}), wiring{})
			r.works(a, b)
			m := s.alloc(4096, everything)
			span := m.Span()
			a.postRecv(1, span)
			a.post(v.Request{Op: v.OpSend, Local: span})
			waiter := make(chan error)
			go func() { waiter <- failed(a.recvCQ.Wait(r.ctx, make([]v.Completion, 1))) }()
			objects := []io.Closer{s.dev, s.pd, a.recvCQ, m, a.qp}
			for i := range 2 * len(objects) {
				check(objects[(first+i)%len(objects)].Close())
			}
			r.is(<-waiter, v.ErrClosed)
			for _, err := range []error{
				a.refuse(v.Request{Op: v.OpSend}), failed(a.qp.PostRecv([]v.Receive{{}})), failed(a.qp.Query()),
				failed(a.sendCQ.Poll(make([]v.Completion, 1))), failed(s.pd.Alloc(1, 0)), failed(s.dev.NewPD()),
			} {
				r.is(err, v.ErrClosed)
			}
		}
	})
}
