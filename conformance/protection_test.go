//go:build linux

package conformance

import (
	"bytes"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	v "github.com/verbena-rdma/verbena"
)

// rightFor gives the remote right that each one-sided operation needs.
var rightFor = []struct {
	op    v.Opcode
	right v.Access
}{{v.OpWrite, v.RemoteWrite}, {v.OpRead, v.RemoteRead}, {v.OpFetchAdd, v.RemoteAtomic}, {v.OpCompareSwap, v.RemoteAtomic}}

// oneSided returns a request that would change memory if it were let through.
func oneSided(op v.Opcode, here, there *v.Region, size int) v.Request {
	if op == v.OpFetchAdd || op == v.OpCompareSwap {
		size = 8
	}
	return v.Request{ID: 1, Op: op, Local: here.Slice(0, size), Remote: there.Remote().Slice(0, size), Compare: word(there, 0), Value: 1}
}

// otherPD returns the side with a PD of its own.
func (s *side) otherPD() *side { return &side{s.r, s.dev, must(s.dev.NewPD()), s.addr} }

// breaks checks the standard outcome of a request that the responder refuses.
func (r *rig) breaks(a, b *end, req v.Request, status v.Status, event v.EventType) {
	r.Helper()
	b.postRecv(9, v.Span{})
	req.Unsignaled = true // a failure completes all the same
	a.post(req, v.Request{ID: 2, Op: v.OpWrite})
	a.sent(req.ID, status)
	a.sent(2, v.StatusFlushed)
	a.reaches(v.StateError)
	if r.rxe("a responder that refuses a one-sided request raises no event") {
		b.reaches(v.StateError)
		return
	}
	b.event(v.Event{Type: event, QP: b.qp})
	b.received(9, v.StatusFlushed)
	b.reaches(v.StateError)
}

func TestBadRemoteTouchesNothing(t *testing.T) {
	const size, room = 5000, 8192
	each(t, func(r *rig) {
		r.lossless()
		for _, m := range memories[:2] {
			for _, o := range rightFor {
				for _, fault := range []string{"key", "tag", "before", "past", "wrap", "right", "PD"} {
					r.run(fmt.Sprint(m.name, "/", o.op, "/", fault), func(r *rig) {
						r.need(o.right != v.RemoteAtomic || r.Features.Atomics, "atomics")
						a, b := r.rc()
						here, there := r.a.heap(room, v.LocalWrite), m.make(r.b, room, everything)
						a.do(oneSided(o.op, here, there, size)) // lets the requester map the region, where it can
						switch fault {
						case "right":
							there = m.make(r.b, room, r.b.rights(everything)&^o.right)
							if o.right == v.RemoteAtomic { // rights would add it again
								check(there.Reregister(nil, v.RegionConfig{Access: everything}))
							}
						case "PD":
							there = m.make(r.b.otherPD(), room, everything)
						}
						copy(here.Bytes(), r.pattern(room))
						req := oneSided(o.op, here, there, size)
						switch fault {
						case "key":
							req.Remote.Key ^= 0x400000
						case "tag":
							req.Remote.Key ^= 1
						case "before":
							req.Remote.Addr -= 8
						case "past": // only its last bytes are outside
							req.Remote.Addr += room - req.Remote.Len + 8
						case "wrap":
							req.Remote.Addr = math.MaxUint64 - 7
						}
						defer r.unchanged(here, there)()
						r.breaks(a, b, req, v.StatusRemoteAccess, v.EventQPAccessError)
					})
				}
			}
		}
	})
}

func TestInvalidRequestTouchesNothing(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		for _, m := range memories[:2] {
			for _, o := range rightFor {
				r.run(fmt.Sprint(m.name, "/", o.op, "/QP right"), func(r *rig) {
					r.need(o.right != v.RemoteAtomic || r.Features.Atomics, "atomics")
					a, b := r.rc()
					here, there := r.a.heap(64, v.LocalWrite), m.make(r.b, 64, everything)
					a.do(oneSided(o.op, here, there, 64))
					check(b.qp.Modify(v.StateRTS, v.QPChange{Access: new(must(b.qp.Query()).Access &^ o.right)}))
					copy(here.Bytes(), r.pattern(64))
					defer r.unchanged(here, there)()
					r.breaks(a, b, oneSided(o.op, here, there, 64), v.StatusRemoteInvalidRequest, v.EventQPInvalidRequest)
				})
			}
			r.run(m.name+"/misaligned atomic", func(r *rig) {
				r.need(r.Features.Atomics, "atomics")
				a, b := r.rc()
				here, there := r.a.heap(8, v.LocalWrite), m.make(r.b, 64, everything)
				req := oneSided(v.OpFetchAdd, here, there, 8)
				a.do(req)
				req.Remote.Addr += 4
				defer r.unchanged(here, there)()
				if r.rxe("a misaligned atomic is refused when it is posted") {
					r.is(a.refuse(req), v.ErrInvalid)
					return
				}
				r.breaks(a, b, req, v.StatusRemoteInvalidRequest, v.EventQPInvalidRequest)
			})
		}
	})
}

// badSpan returns 5000 bytes of a region, named wrongly in one way.
func (s *side) badSpan(fault string) (*v.Region, v.Span) {
	const size = 5000
	if fault == "PD" {
		s = s.otherPD()
	}
	access := v.LocalWrite
	if fault == "right" {
		access = 0
	}
	m := s.heap(size, access)
	key, addr := m.Span().Key(), m.Span().Addr()
	switch fault {
	case "key":
		key ^= 0x400000
	case "range":
		addr -= 8
	}
	return m, v.KeySpan(key, addr, size)
}

func TestBadLocalSpanTouchesNothing(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		for _, op := range []v.Opcode{v.OpSend, v.OpWrite, v.OpRead} {
			for _, fault := range []string{"key", "range", "PD", "right"} {
				if fault == "right" && op != v.OpRead {
					continue
				}
				r.run(fmt.Sprint(op, "/", fault), func(r *rig) {
					a, b := r.rc()
					here, span := r.a.badSpan(fault)
					there := r.b.alloc(span.Len(), everything)
					b.postRecv(1, there.Span())
					defer r.unchanged(here, there)()
					want := []v.Status{v.StatusLocalProtection}
					if r.rxe("a request with a bad local key is a local QP operation error, or is flushed") {
						want = append(want, v.StatusLocalQPOperation, v.StatusFlushed)
					}
					a.do(v.Request{Op: op, Local: span, Remote: there.Remote()}, want...)
					a.reaches(v.StateError)
					r.idle(b.recvCQ)
				})
			}
		}
	})
}

func TestBadReceiveTouchesNothing(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		for _, fault := range []string{"key", "range", "PD", "right"} {
			r.run(fault, func(r *rig) {
				a, b := r.rc()
				there, span := r.b.badSpan(fault)
				b.postRecv(1, span)
				defer r.unchanged(there)()
				a.do(v.Request{Op: v.OpSend, Local: r.a.heap(span.Len(), 0).Span()}, v.StatusRemoteOperation)
				want := []v.Status{v.StatusLocalProtection}
				if r.rxe("a receive with a bad key is a local QP operation error") {
					want = append(want, v.StatusLocalQPOperation)
				}
				b.received(1, want...)
				b.reaches(v.StateError)
			})
		}
	})
}

func TestReceiveTooShort(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		for _, size := range []int{17, 9000} {
			a, b := r.rc()
			there := r.b.heap(size+50, v.LocalWrite)
			beyond := bytes.Clone(there.Bytes()[size-1:])
			b.postRecv(1, there.Slice(0, size-1))
			sender, receiver := []v.Status{v.StatusRemoteInvalidRequest}, []v.Status{v.StatusLocalLength}
			if r.rxe("a receive that is too short is an operation error on both sides") {
				sender, receiver = append(sender, v.StatusRemoteOperation), append(receiver, v.StatusLocalQPOperation)
			}
			a.do(v.Request{Op: v.OpSend, Local: r.a.heap(size, 0).Span()}, sender...)
			b.received(1, receiver...)
			r.same("the bytes after the buffer", there.Bytes()[size-1:], beyond)
		}
	})
}

// Allocated memory is what a peer on the same host maps, and reaches without asking.
func TestRevocation(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		for _, how := range []string{"close", "close in use", "reregister", "fail QP", "close QP"} {
			for _, o := range rightFor[:3] {
				r.run(fmt.Sprint(how, "/", o.op), func(r *rig) {
					r.need(o.right != v.RemoteAtomic || r.Features.Atomics, "atomics")
					a, b := r.wire(r.a.newEnd(v.QPConfig{}), r.b.newEnd(v.QPConfig{}), wiring{retry: v.Retry{Timeout: 30 * time.Millisecond}})
					here, there := r.a.heap(1<<16, v.LocalWrite), r.b.alloc(1<<16, everything)
					req := oneSided(o.op, here, there, 1<<16)
					a.do(req)
					if r.name == "shm" {
						r.eventually("a request takes the one-copy path", func() bool {
							a.do(req)
							return must(a.qp.Counters()).OneCopyBytes > 0
						})
					}
					copy(here.Bytes(), r.pattern(1<<16))
					defer r.unchanged(here)()
					want := v.StatusRemoteAccess
					if !strings.HasPrefix(how, "close") || how == "close QP" {
						defer r.unchanged(there)()
					}
					switch how {
					case "close":
						check(there.Close())
					case "close in use":
						b.postRecv(1, there.Span())
						check(there.Close())
					case "reregister":
						check(there.Reregister(nil, v.RegionConfig{Access: v.LocalWrite}))
					case "fail QP":
						want = v.StatusRetriesExceeded
						check(b.qp.Modify(v.StateError, v.QPChange{}))
					case "close QP":
						want = v.StatusRetriesExceeded
						check(b.qp.Close())
					}
					a.do(req, want)
				})
			}
		}
	})
}

func TestClosingABusyRegionEndsRemoteAccessAtOnce(t *testing.T) {
	each(t, func(r *rig) {
		r.lossless()
		a, b := r.rc()
		here, there := r.a.heap(64, v.LocalWrite), r.b.heap(64, everything)
		copy(here.Bytes(), r.pattern(64))
		req := oneSided(v.OpWrite, here, there, 64)
		defer r.unchanged(there)()
		b.postRecv(1, there.Span())
		check(there.Close())
		a.do(req, v.StatusRemoteAccess)
	})
}
