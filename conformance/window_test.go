//go:build linux

package conformance

import (
	"bytes"
	"fmt"
	"testing"

	v "github.com/verbena-rdma/verbena"
)

// A windowRig is a connection on which b opens part of there to a.
type windowRig struct {
	*rig
	a, b        *end
	w           *v.Window
	typ         v.WindowType
	here, there *v.Region
}

func (r *rig) hasWindows(typ v.WindowType) bool {
	return typ == v.WindowType1 && r.Features.WindowsType1 || typ == v.WindowType2 && r.Features.WindowsType2
}

func eachWindow(t *testing.T, test func(*windowRig), types ...v.WindowType) {
	if types == nil {
		types = []v.WindowType{v.WindowType1, v.WindowType2}
	}
	each(t, func(r *rig) {
		r.lossless()
		for _, typ := range types {
			for _, m := range memories[:2] {
				r.run(fmt.Sprint(typ, "/", m.name), func(r *rig) {
					r.need(r.hasWindows(typ), fmt.Sprint("windows of ", typ))
					w := &windowRig{rig: r, typ: typ, w: must(r.b.pd.NewWindow(typ))}
					w.a, w.b = r.rc()
					w.here, w.there = r.a.heap(8192, v.LocalWrite), m.make(r.b, 16384, v.LocalWrite|v.WindowBind)
					test(w)
				})
			}
		}
	})
}

const windowStart, windowSize = 1000, 5000

func (w *windowRig) span() v.Span { return w.there.Slice(windowStart, windowStart+windowSize) }

func (w *windowRig) bind(access v.Access) v.Remote {
	w.Helper()
	req, remote, err := w.w.Bind(w.span(), access)
	check(err)
	equal(w.rig, "the kind", w.b.do(req).Kind, v.KindBindWindow)
	return remote
}

func (w *windowRig) write(to v.Remote) v.Request {
	copy(w.here.Bytes(), w.pattern(windowSize))
	return v.Request{Op: v.OpWrite, Local: w.here.Slice(0, windowSize), Remote: to}
}

func (w *windowRig) opens(to v.Remote) {
	w.Helper()
	want := bytes.Clone(w.there.Bytes())
	w.a.do(w.write(to))
	copy(want[windowStart:], w.here.Bytes()[:windowSize])
	w.same("a write through the window", w.there.Bytes(), want)
}

func (w *windowRig) refuses(to v.Remote) {
	w.Helper()
	defer w.unchanged(w.there)()
	w.a.do(w.write(to), v.StatusRemoteAccess)
}

func TestWindowOpensItsRange(t *testing.T) {
	eachWindow(t, func(w *windowRig) {
		remote := w.bind(v.RemoteWrite | v.RemoteRead)
		w.opens(remote)
		clear(w.here.Bytes())
		w.a.do(v.Request{Op: v.OpRead, Local: w.here.Slice(0, windowSize), Remote: remote})
		w.same("a read through the window", w.here.Bytes()[:windowSize], w.span().Bytes())
		w.skipRXE("a write past a window, inside its region, succeeds")
		remote.Addr++
		w.refuses(remote)
	})
}

func TestWindowHasItsOwnRights(t *testing.T) {
	eachWindow(t, func(w *windowRig) { w.refuses(w.bind(v.RemoteRead)) })
}

func TestZeroBasedWindow(t *testing.T) {
	eachWindow(t, func(w *windowRig) {
		remote := w.bind(v.RemoteWrite | v.ZeroBased)
		equal(w.rig, "the address", remote.Addr, 0)
		w.opens(remote)
	}, v.WindowType2)
}

func TestUnboundWindowRefuses(t *testing.T) {
	eachWindow(t, func(w *windowRig) {
		remote := w.bind(v.RemoteWrite)
		w.opens(remote)
		w.b.do(w.w.Unbind())
		w.refuses(remote)
	})
}

func TestStaleWindowKeyIsRefused(t *testing.T) {
	eachWindow(t, func(w *windowRig) {
		stale := w.bind(v.RemoteWrite)
		w.opens(stale)
		if w.typ == v.WindowType2 {
			equal(w.rig, "the kind", w.b.do(w.w.Unbind()).Kind, v.KindLocalInvalidate)
		}
		w.opens(w.bind(v.RemoteWrite))
		w.refuses(stale)
	})
}

func TestClosingEndsAWindow(t *testing.T) {
	eachWindow(t, func(w *windowRig) {
		remote := w.bind(v.RemoteWrite)
		w.opens(remote)
		w.is(w.there.Reregister(nil, v.RegionConfig{}), v.ErrBusy)
		check(w.w.Close())
		w.refuses(remote)

		w.a, w.b = w.rc()
		w.w = must(w.b.pd.NewWindow(w.typ))
		remote = w.bind(v.RemoteWrite)
		w.opens(remote)
		check(w.there.Close())
		w.a.do(w.write(remote), v.StatusRemoteAccess)
	})
}

func TestWindowAndOtherQPs(t *testing.T) {
	eachWindow(t, func(w *windowRig) {
		remote := w.bind(v.RemoteWrite)
		w.a, _ = w.rc()
		if w.typ == v.WindowType1 {
			w.opens(remote)
		} else {
			w.refuses(remote)
		}
	})
}

func TestClosingAQPSparesItsInvalidatedWindows(t *testing.T) {
	eachWindow(t, func(w *windowRig) {
		spare := w.w
		w.bind(v.RemoteWrite)
		w.b.do(spare.Unbind())
		w.w = must(w.b.pd.NewWindow(w.typ))
		remote := w.bind(v.RemoteWrite)
		check(w.b.qp.Close())

		w.a, w.b = w.rc()
		w.w = spare
		w.opens(w.bind(v.RemoteWrite))
		w.refuses(remote)
	}, v.WindowType2)
}

func TestBindAndSendInOneBatch(t *testing.T) {
	eachWindow(t, func(w *windowRig) {
		req, remote, err := w.w.Bind(w.span(), v.RemoteWrite)
		check(err)
		req.Unsignaled = true
		w.a.postRecv(1, w.here.Span())
		w.b.post(req, v.Request{ID: 2, Op: v.OpSend, Inline: must(remote.MarshalBinary()), Fence: true})
		var told v.Remote
		check(told.UnmarshalBinary(w.here.Bytes()[:w.a.received(1).Len]))
		w.opens(told)
		w.b.sent(2)
	})
}

func TestSendWithInvalidate(t *testing.T) {
	eachWindow(t, func(w *windowRig) {
		var remote v.Remote
		for _, size := range []int{0, 16, 7000} {
			remote = w.bind(v.RemoteWrite)
			w.opens(remote)
			in := w.b.heap(7000, v.LocalWrite)
			w.b.postRecv(1, in.Span())
			w.a.do(v.Request{Op: v.OpSendInvalidate, Local: w.here.Slice(0, size), Remote: remote})
			equal(w.rig, "the receive", defined(w.b.received(1)),
				v.Completion{ID: 1, Kind: v.KindReceive, Flags: v.HasInvalidated, Imm: remote.Key, Len: size, QPN: w.b.qp.Num()})
			w.same("message", in.Bytes()[:size], w.here.Bytes()[:size])
		}
		w.refuses(remote)
	}, v.WindowType2)
}

func TestBadBinds(t *testing.T) {
	each(t, func(r *rig) {
		for _, typ := range []v.WindowType{v.WindowType1, v.WindowType2} {
			for _, fault := range []string{"no bind right", "no write right", "outside", "PD", "bound"} {
				if fault == "bound" && typ == v.WindowType1 {
					continue
				}
				r.run(fmt.Sprint(typ, "/", fault), func(r *rig) {
					r.need(r.hasWindows(typ), fmt.Sprint("windows of ", typ))
					_, b := r.rc()
					w, m := must(r.b.pd.NewWindow(typ)), r.b.heap(4096, v.LocalWrite|v.WindowBind)
					span := m.Span()
					switch fault {
					case "no bind right":
						span = r.b.heap(4096, v.LocalWrite).Span()
					case "no write right":
						span = r.b.heap(4096, v.WindowBind).Span()
					case "outside": // span keeps the length that the region had
						check(m.Reregister(nil, v.RegionConfig{Buffers: [][]byte{m.Bytes()[:4095]}, Access: m.Access()}))
					case "PD":
						span = r.b.otherPD().heap(4096, m.Access()).Span()
					case "bound":
						req, _, _ := w.Bind(span, v.RemoteWrite)
						b.do(req)
					}
					req, _, err := w.Bind(span, v.RemoteWrite)
					check(err)
					want := []v.Status{v.StatusWindowBind}
					if r.rxe("a bad bind may be flushed") {
						want = append(want, v.StatusFlushed)
					}
					b.do(req, want...)
					b.reaches(v.StateError)
				})
			}
		}
	})
}
