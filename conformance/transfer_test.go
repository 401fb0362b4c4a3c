//go:build linux

package conformance

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"runtime"
	"slices"
	"testing"

	v "github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/mem"
)

const imm = 0xa1b2c3d4

var dataOps = []v.Opcode{v.OpSend, v.OpSendImm, v.OpWrite, v.OpWriteImm, v.OpRead}

// transfer moves size bytes between here and there, at odd offsets, and checks
// both completions and every byte around them.
func (r *rig) transfer(a, b *end, op v.Opcode, here, there *v.Region, size int) {
	r.Helper()
	const guard = 64
	local, remote := here.Slice(3, 3+size), there.Slice(5, 5+size)
	src, dst, around, at := local, remote, there.Bytes()[:size+guard], 5
	if op == v.OpRead {
		src, dst, around, at = remote, local, here.Bytes()[:size+guard], 3
	}
	data := r.pattern(size)
	copy(src.Bytes(), data)
	want := bytes.Clone(around)
	copy(want[at:], data)

	wantSent := v.Completion{ID: math.MaxUint64, QPN: a.qp.Num(), Kind: v.KindWrite}
	wantReceived := v.Completion{ID: 2, QPN: b.qp.Num(), Kind: v.KindReceive, Len: size}
	switch op {
	case v.OpSend, v.OpSendImm:
		wantSent.Kind = v.KindSend
		b.postRecv(2, there.Slice(5, 5+size+guard/2))
	case v.OpWriteImm:
		wantReceived.Kind = v.KindReceiveWriteImm
		b.postRecv(2, v.Span{})
	case v.OpRead:
		wantSent.Kind, wantSent.Len = v.KindRead, dst.Len()
	}
	if op == v.OpSendImm || op == v.OpWriteImm {
		wantReceived.Flags, wantReceived.Imm = v.HasImm, imm
	}
	what := fmt.Sprintf("%v of %d bytes", op, size)
	sent := a.do(v.Request{ID: wantSent.ID, Op: op, Local: local, Remote: remote.Remote(), Imm: imm})
	if op != v.OpRead {
		sent.Len = 0 // undefined
	}
	equal(r, "the completion of a "+what, defined(sent), wantSent)
	if op != v.OpWrite && op != v.OpRead {
		equal(r, "the receive of a "+what, defined(b.received(2)), wantReceived)
	}
	r.same(what, around, want)
	r.same("the source of a "+what, src.Bytes(), data)
}

// defined clears the fields that mean nothing on a connected QP.
func defined(c v.Completion) v.Completion {
	if c.Flags&(v.HasImm|v.HasInvalidated) == 0 {
		c.Imm = 0
	}
	c.SourceQPN, c.SourceLID, c.ServiceLevel, c.Timestamp = 0, 0, 0, 0
	return c
}

func TestEveryOperationOnEveryMemory(t *testing.T) {
	each(t, func(r *rig) {
		for _, m := range memories {
			r.run(m.name, func(r *rig) {
				a, b := r.rc()
				here, there := m.make(r.a, 1<<18, everything), m.make(r.b, 1<<18, everything)
				for _, size := range []int{0, 1, 2, 3, 4, 63, 1000, 4099, 65536, 200_001} {
					for _, op := range dataOps {
						r.transfer(a, b, op, here, there, size)
					}
				}
				r.idle(a.sendCQ, a.recvCQ, b.sendCQ, b.recvCQ)
				equal(r, "the link", string(a.qp.Link()), r.path)
			})
		}
	})
}

func TestSizesAroundEveryMTU(t *testing.T) {
	each(t, func(r *rig) {
		here, there := r.a.heap(1<<14, everything), r.b.heap(1<<14, everything)
		for mtu := 256; mtu <= r.a.mtu(); mtu *= 2 {
			a, b := r.wire(r.a.newEnd(v.QPConfig{}), r.b.newEnd(v.QPConfig{}), wiring{mtu: mtu})
			for _, size := range []int{mtu - 1, mtu, mtu + 1, 2 * mtu, 2*mtu + 1, 3*mtu - 1} {
				for _, op := range dataOps {
					r.transfer(a, b, op, here, there, size)
				}
			}
		}
	})
}

func TestLargeMessages(t *testing.T) {
	each(t, func(r *rig) {
		const size = 2<<20 + 17
		a, b := r.rc()
		here, there := r.a.heap(size+100, everything), r.b.heap(size+100, everything)
		for _, op := range []v.Opcode{v.OpSend, v.OpWrite, v.OpRead} {
			r.transfer(a, b, op, here, there, size)
		}
	})
}

func TestZeroLengthNeedsNoKey(t *testing.T) {
	each(t, func(r *rig) {
		a, b := r.rc()
		a.do(v.Request{Op: v.OpWrite})
		a.do(v.Request{Op: v.OpRead})
		for _, op := range []v.Opcode{v.OpSend, v.OpSendImm, v.OpWriteImm} {
			b.postRecv(1, v.Span{})
			a.do(v.Request{Op: op, Imm: imm})
			equal(r, "the length", b.received(1).Len, 0)
		}
	})
}

func TestPSNWraps(t *testing.T) {
	each(t, func(r *rig) {
		here, there := r.a.heap(4096, everything), r.b.heap(4096, everything)
		for _, op := range dataOps {
			a, b := r.wire(r.a.newEnd(v.QPConfig{}), r.b.newEnd(v.QPConfig{}), wiring{mtu: 256, psn: 1<<24 - 3})
			r.transfer(a, b, op, here, there, 2000)
			r.transfer(a, b, op, here, there, 300)
		}
	})
}

// pieces returns spans of the given sizes, each in a region of its own.
func (s *side) pieces(sizes ...int) (spans []v.Span) {
	for i, size := range sizes {
		spans = append(spans, memories[i%2].make(s, size+9, v.LocalWrite).Slice(7, 7+size))
	}
	return spans
}

func join(spans []v.Span) (b []byte) {
	for _, s := range spans {
		b = append(b, s.Bytes()...)
	}
	return b
}

func TestScatterGather(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Limits.SGEs >= 4, "4 SGEs")
		cfg := v.QPConfig{SendSGEs: 4, RecvSGEs: 4}
		a, b := r.wire(r.a.newEnd(cfg), r.b.newEnd(cfg), wiring{mtu: 256})
		const size = 1 + 255 + 700 + 44
		gather, scatter := r.a.pieces(1, 255, 0, 700, 44), r.b.pieces(257, 0, 3, 740, 50)
		tail := bytes.Clone(scatter[4].Bytes())
		b.postRecv(1, scatter[0], scatter[1:]...)
		a.do(v.Request{Op: v.OpSend, Local: gather[0], More: gather[1:]})
		equal(r, "the length", b.received(1).Len, size)
		r.same("send", join(scatter), append(join(gather), tail...))

		for _, m := range memories[:2] {
			there := m.make(r.b, size, everything)
			a.do(v.Request{Op: v.OpWrite, More: gather, Remote: there.Remote()})
			r.same("write", there.Bytes(), join(gather))
			copy(there.Bytes(), r.pattern(size))
			equal(r, "the length", a.do(v.Request{Op: v.OpRead, Local: gather[0], More: gather[1:], Remote: there.Remote()}).Len, size)
			r.same("read", join(gather), there.Bytes())
		}
	})
}

func TestInlineDataIsCopiedByPost(t *testing.T) {
	each(t, func(r *rig) {
		most := min(r.Limits.Inline, 400)
		r.need(most >= 16, "inline data")
		a, b := r.wire(r.a.newEnd(v.QPConfig{Inline: most}), r.b.newEnd(v.QPConfig{}), wiring{mtu: 256})
		for _, m := range memories[:2] {
			there := m.make(r.b, most, everything)
			for _, size := range []int{1, 12, 13, most} {
				for _, op := range dataOps[:4] {
					data := r.pattern(size)
					buf := bytes.Clone(data)
					a.post(v.Request{Op: op, Inline: buf, Remote: there.Remote()})
					clear(buf) // before a send can have been delivered
					if op != v.OpWrite {
						b.postRecv(1, there.Span())
						equal(r, "the length", b.received(1).Len, size)
					}
					a.sent(0)
					r.same(op.String(), there.Bytes()[:size], data)
				}
			}
		}
	})
}

func TestUnsignaledRequests(t *testing.T) {
	each(t, func(r *rig) {
		for _, m := range memories[:2] {
			a, _ := r.pair(v.QPConfig{SendDepth: 8})
			here, there := r.a.heap(64*8, 0), m.make(r.b, 64*8, everything)
			// The eighth one's completion must free the places of all eight.
			for i := range 64 {
				a.post(v.Request{
					ID: uint64(i), Op: v.OpWrite, Unsignaled: i%8 != 7, Local: here.Slice(8*i, 8*i+8), Remote: there.Remote().Slice(8*i, 8*i+8),
				})
				if i%8 == 7 {
					a.sent(uint64(i))
				}
			}
			r.same("writes", there.Bytes(), here.Bytes())
			r.idle(a.sendCQ)
		}
	})
}

func TestFenceWaitsForARead(t *testing.T) {
	each(t, func(r *rig) {
		const size = 100_000
		for _, m := range memories[:2] {
			a, _ := r.rc()
			via, from, to := m.make(r.a, size, v.LocalWrite), m.make(r.b, size, v.RemoteRead), m.make(r.b, size, v.RemoteWrite)
			a.post(v.Request{ID: 1, Op: v.OpRead, Local: via.Span(), Remote: from.Remote(), Unsignaled: true},
				v.Request{ID: 2, Op: v.OpWrite, Local: via.Span(), Remote: to.Remote(), Fence: true})
			a.sent(2)
			r.same("what was read and written back", to.Bytes(), from.Bytes())
		}
	})
}

// A write must not overtake a send, nor a read a write, even where one needs no packets.
func TestBatchRunsInOrder(t *testing.T) {
	each(t, func(r *rig) {
		const rounds, size = 30, 1500
		for _, m := range memories[:2] {
			a, b := r.rc()
			out, back, there := r.a.heap(2*size, 0), r.a.heap(rounds*size, v.LocalWrite), m.make(r.b, rounds*size, everything)
			var batch []v.Request
			for i := range rounds {
				at := there.Slice(i*size, (i+1)*size)
				b.postRecv(uint64(i), at)
				batch = append(batch,
					v.Request{ID: uint64(3 * i), Op: v.OpSend, Local: out.Slice(0, size)},
					v.Request{ID: uint64(3*i + 1), Op: v.OpWrite, Local: out.Slice(size, size+i+1), Remote: at.Remote()},
					v.Request{ID: uint64(3*i + 2), Op: v.OpRead, Local: back.Slice(i*size, (i+1)*size), Remote: at.Remote()})
			}
			a.post(batch...)
			for i := range batch {
				a.sent(uint64(i))
			}
			for i := range rounds {
				b.received(uint64(i))
				r.same("read", back.Bytes()[i*size:][:size], slices.Concat(out.Bytes()[size:][:i+1], out.Bytes()[i+1:size]))
			}
		}
	})
}

func TestReadsBeyondTheReadDepthWait(t *testing.T) {
	each(t, func(r *rig) {
		const reads, size = 40, 3000
		for _, depth := range []int{1, min(4, r.Limits.ReadDepth)} {
			a, _ := r.wire(r.a.newEnd(v.QPConfig{}), r.b.newEnd(v.QPConfig{}), wiring{readDepth: depth})
			here, there := r.a.heap(reads*size, v.LocalWrite), r.b.heap(reads*size, v.RemoteRead)
			var batch []v.Request
			for i := range reads {
				batch = append(batch, v.Request{
					ID: uint64(i), Op: v.OpRead, Local: here.Slice(i*size, (i+1)*size), Remote: there.Remote().Slice(i*size, (i+1)*size),
				})
			}
			a.post(batch...)
			for i := range reads {
				a.sent(uint64(i))
			}
			r.same("reads", here.Bytes(), there.Bytes())
		}
	})
}

func TestBothWaysAtOnce(t *testing.T) {
	each(t, func(r *rig) {
		const messages, size = 100, 5000
		a, b := r.rc()
		out := []*v.Region{r.a.heap(messages*size, 0), r.b.alloc(messages*size, 0)}
		in := []*v.Region{r.a.alloc(messages*size, v.LocalWrite), r.b.heap(messages*size, v.LocalWrite)}
		for i := range messages {
			for j, e := range []*end{a, b} {
				e.postRecv(uint64(i), in[j].Slice(i*size, (i+1)*size))
				e.post(v.Request{ID: uint64(i), Op: v.OpSend, Local: out[j].Slice(i*size, (i+1)*size)})
			}
		}
		for j, e := range []*end{a, b} {
			for i := range messages {
				e.sent(uint64(i))
				e.received(uint64(i))
			}
			r.same("messages", in[j].Bytes(), out[1-j].Bytes())
		}
		r.idle(a.recvCQ, b.recvCQ)
	})
}

func word(m *v.Region, at int) uint64 { return binary.NativeEndian.Uint64(m.Bytes()[at:]) }

func TestAtomics(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.Atomics, "atomics")
		const start uint64 = 0x0102030405060708
		for _, m := range memories {
			a, _ := r.rc()
			old, there := r.a.heap(8, v.LocalWrite), m.make(r.b, 24, everything)
			binary.NativeEndian.PutUint64(there.Bytes()[8:], start)
			before, after := word(there, 0), word(there, 16)
			for _, step := range []struct {
				op                       v.Opcode
				kind                     v.Kind
				compare, value, was, now uint64
			}{
				{v.OpFetchAdd, v.KindFetchAdd, 0, 0xff, start, start + 0xff},
				{v.OpCompareSwap, v.KindCompareSwap, start, 1, start + 0xff, start + 0xff},
				{v.OpCompareSwap, v.KindCompareSwap, start + 0xff, math.MaxUint64, start + 0xff, math.MaxUint64},
				{v.OpFetchAdd, v.KindFetchAdd, 0, 2, math.MaxUint64, 1},
			} {
				c := a.do(v.Request{Op: step.op, Local: old.Span(), Remote: there.Remote().Slice(8, 16), Compare: step.compare, Value: step.value})
				equal(r, "the completion", defined(c), v.Completion{Kind: step.kind, Len: 8, QPN: a.qp.Num()})
				equal(r, "the old value", word(old, 0), step.was)
				equal(r, "the words", [3]uint64{word(there, 0), word(there, 8), word(there, 16)}, [3]uint64{before, step.now, after})
			}
		}
	})
}

func TestEachAtomicRunsOnce(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.Features.Atomics, "atomics")
		const qps, adds = 4, 100
		for _, m := range memories[:2] {
			counter, old := m.make(r.b, 8, everything), r.a.heap(8*qps*adds, v.LocalWrite)
			clear(counter.Bytes())
			var ends []*end
			var posts []func() error
			for q := range qps {
				a, _ := r.rc()
				batch := make([]v.Request, adds)
				for i := range batch {
					at := 8 * (q*adds + i)
					batch[i] = v.Request{Op: v.OpFetchAdd, Local: old.Slice(at, at+8), Remote: counter.Remote(), Value: 1, Unsignaled: i < adds-1}
				}
				ends, posts = append(ends, a), append(posts, func() error { return failed(a.qp.Post(batch)) })
			}
			r.together(posts...)
			for _, a := range ends {
				a.sent(0)
			}
			seen := map[uint64]bool{}
			for i := range qps * adds {
				seen[word(old, 8*i)] = true
			}
			equal(r, "the number of different old values", len(seen), qps*adds)
			equal(r, "the counter", word(counter, 0), qps*adds)
		}
	})
}

func TestPostAndPollAllocateNothing(t *testing.T) {
	each(t, func(r *rig) {
		r.need(r.faults == nil, "a link that does not copy packets to inject faults")
		r.need(r.Software || !mem.Race, "a build without the race detector, under which foreign calls allocate")
		for _, m := range memories[:2] {
			a, b := r.rc()
			here, there := m.make(r.a, 8192, everything), m.make(r.b, 8192, everything)
			batch := []v.Request{
				{Op: v.OpWrite, Local: here.Slice(0, 10), More: []v.Span{here.Slice(10, 5000)}, Remote: there.Remote(), Unsignaled: true},
				{Op: v.OpRead, Local: here.Slice(5000, 8000), Remote: there.Remote()},
				{Op: v.OpSendImm, Inline: []byte("inline")},
			}
			receives, out := []v.Receive{{Local: there.Slice(8000, 8192)}}, make([]v.Completion, 8)
			round := func() {
				must(b.qp.PostRecv(receives))
				must(a.qp.Post(batch))
				for n := 0; n < 3; runtime.Gosched() {
					for _, cq := range [...]*v.CQ{a.sendCQ, b.recvCQ} {
						for _, c := range out[:must(cq.Poll(out))] {
							check(c.Err())
							n++
						}
					}
					check(r.ctx.Err())
				}
			}
			// The count is the whole process's, and a new device may still be setting itself up.
			allocs := testing.AllocsPerRun(50, round)
			for try := 0; allocs > 0 && try < 5; try++ {
				settle()
				allocs = testing.AllocsPerRun(50, round)
			}
			equal(r, "the number of allocations", allocs, 0)
		}
	})
}
