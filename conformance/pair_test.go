//go:build linux

package conformance

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	v "github.com/verbena-rdma/verbena"
)

const everything = v.LocalWrite | v.RemoteWrite | v.RemoteRead

// A memory is a way to make a region. Its bytes start as a pattern.
type memory struct {
	name string
	make func(s *side, size int, access v.Access) *v.Region
}

var memories = []memory{{"alloc", (*side).alloc}, {"heap", (*side).heap}, {"file", (*side).file}}

// rights adds the atomic right to a region that has all others, if the device knows it.
func (s *side) rights(access v.Access) v.Access {
	if access&everything == everything && s.dev.Attrs().Features.Atomics {
		access |= v.RemoteAtomic
	}
	return access
}

func (s *side) alloc(size int, access v.Access) *v.Region {
	m := must(s.pd.Alloc(size, s.rights(access)))
	copy(m.Bytes(), s.r.pattern(size))
	return m
}

func (s *side) heap(size int, access v.Access) *v.Region {
	return must(s.pd.Register(s.r.pattern(size), s.rights(access)))
}

func (s *side) file(size int, access v.Access) *v.Region {
	m := must(s.pd.Register(s.r.mapFile(size, syscall.PROT_READ|syscall.PROT_WRITE), s.rights(access)))
	s.r.Cleanup(func() { _ = m.Close() })
	return m
}

func (r *rig) mapFile(size, prot int) []byte {
	dir := r.TempDir()
	if !r.Software {
		dir = "/dev/shm" // Linux lets no card write to the cache of a disk's file
	}
	f := must(os.CreateTemp(dir, "verbena"))
	defer f.Close()
	check(os.Remove(f.Name()))
	must(f.Write(r.pattern(size)))
	flags := syscall.MAP_SHARED
	if !r.Software && prot == syscall.PROT_READ {
		flags = syscall.MAP_PRIVATE // before 6.2, Linux cannot pin a shared mapping that is read-only
	}
	b := must(syscall.Mmap(int(f.Fd()), 0, size, prot, flags))
	r.Cleanup(func() { _ = syscall.Munmap(b) })
	return b
}

// unchanged returns a check that the regions still hold what they hold now.
func (r *rig) unchanged(regions ...*v.Region) func() {
	var memory, before [][]byte
	for _, m := range regions {
		memory, before = append(memory, m.Bytes()), append(before, bytes.Clone(m.Bytes()))
	}
	return func() {
		r.Helper()
		for i := range regions {
			r.same("memory that nothing may touch", memory[i], before[i])
		}
	}
}

// An end is a QP with its CQs.
type end struct {
	*side
	qp             *v.QP
	sendCQ, recvCQ *v.CQ
}

func (s *side) newEnd(cfg v.QPConfig) *end {
	f := s.dev.Attrs().Features
	s.r.need(cfg.Type != v.UC || f.UC, "UC")
	s.r.need(cfg.Type != v.UD || f.UD, "UD")
	if cfg.SendCQ == nil {
		cfg.SendCQ = must(s.dev.NewCQ(v.CQConfig{}))
	}
	if cfg.RecvCQ == nil {
		cfg.RecvCQ = must(s.dev.NewCQ(v.CQConfig{}))
	}
	return &end{s, must(s.pd.NewQP(cfg)), cfg.SendCQ, cfg.RecvCQ}
}

// A wiring says how to join two ends. Its zero values are defaults.
type wiring struct {
	mtu, readDepth int
	psn            uint32
	retry          v.Retry
}

// pair returns two connected ends of one configuration.
func (r *rig) pair(cfg v.QPConfig) (a, b *end) {
	return r.wire(r.a.newEnd(cfg), r.b.newEnd(cfg), wiring{})
}

func (r *rig) rc() (a, b *end) { return r.pair(v.QPConfig{}) }

func (r *rig) wire(a, b *end, w wiring) (_, _ *end) {
	r.need(r.Transport != "iWARP", "QPs that connect without the connection manager")
	ea, eb := a.endpoint(w), b.endpoint(w)
	if r.faults != nil {
		w.retry.Timeout = cmp.Or(w.retry.Timeout, 30*time.Millisecond)
	}
	check(a.qp.Connect(ea, eb, w.retry))
	check(b.qp.Connect(eb, ea, w.retry))
	return a, b
}

func (e *end) endpoint(w wiring) v.Endpoint {
	p := must(e.qp.Endpoint(e.addr))
	p.MTU, p.ReadDepth, p.PSN = cmp.Or(w.mtu, p.MTU), cmp.Or(w.readDepth, p.ReadDepth), cmp.Or(w.psn, p.PSN)
	return p
}

func (s *side) mtu() int { return must(s.dev.Port(1)).MTU }

func (e *end) post(reqs ...v.Request) {
	e.r.Helper()
	if n, err := e.qp.Post(reqs); n != len(reqs) || err != nil {
		e.r.Fatalf("Post took %d of %d: %v", n, len(reqs), err)
	}
}

// refuse posts a request that must not be accepted.
func (e *end) refuse(req v.Request) error {
	e.r.Helper()
	n, err := e.qp.Post([]v.Request{req})
	if n != 0 || err == nil {
		e.r.Fatalf("Post took %v", req.Op)
	}
	return err
}

func (e *end) postRecv(id uint64, local v.Span, more ...v.Span) {
	e.r.Helper()
	if n, err := e.qp.PostRecv([]v.Receive{{ID: id, Local: local, More: more}}); n != 1 || err != nil {
		e.r.Fatalf("PostRecv = %d, %v", n, err)
	}
}

func (r *rig) next(cq *v.CQ) v.Completion {
	r.Helper()
	ctx, cancel := context.WithTimeout(r.ctx, patience)
	defer cancel()
	var c [1]v.Completion
	if _, err := cq.Wait(ctx, c[:]); err != nil {
		r.Fatalf("waiting for a completion: %v", err)
	}
	return c[0]
}

// completed checks the next completion. It must have one of the statuses, or succeed if none is given.
func (e *end) completed(cq *v.CQ, id uint64, statuses []v.Status) v.Completion {
	e.r.Helper()
	if statuses == nil {
		statuses = []v.Status{v.StatusSuccess}
	}
	c := e.r.next(cq)
	if c.ID != id || c.QPN != e.qp.Num() || !slices.Contains(statuses, c.Status) {
		e.r.Fatalf("got completion %+v (%v), want ID %d on QP %d with %v", c, c.Err(), id, e.qp.Num(), statuses)
	}
	return c
}

func (e *end) sent(id uint64, statuses ...v.Status) v.Completion {
	e.r.Helper()
	return e.completed(e.sendCQ, id, statuses)
}

func (e *end) received(id uint64, statuses ...v.Status) v.Completion {
	e.r.Helper()
	return e.completed(e.recvCQ, id, statuses)
}

// do posts a request and waits for it.
func (e *end) do(req v.Request, statuses ...v.Status) v.Completion {
	e.r.Helper()
	e.post(req)
	return e.sent(req.ID, statuses...)
}

// idle checks that no completion comes.
func (r *rig) idle(cqs ...*v.CQ) {
	r.Helper()
	settle()
	for _, cq := range cqs {
		var c [1]v.Completion
		if n, err := cq.Poll(c[:]); n != 0 || err != nil {
			r.Fatalf("got completion %+v and error %v, want neither", c[:n], err)
		}
	}
}

// works checks that a message crosses a connection.
func (r *rig) works(from, to *end) {
	r.Helper()
	out, in := from.heap(100, 0), to.heap(100, v.LocalWrite)
	to.postRecv(77, in.Span())
	from.do(v.Request{ID: 78, Op: v.OpSend, Local: out.Span()})
	to.received(77)
	r.same("message", in.Bytes(), out.Bytes())
}

func (e *end) reaches(state v.QPState) {
	e.r.Helper()
	e.r.eventually(fmt.Sprint("the QP is in ", state), func() bool { return must(e.qp.Query()).State == state })
}

// event waits for an event, and passes over others.
func (s *side) event(want v.Event) {
	s.r.Helper()
	var seen []v.Event
	for timeout := time.After(patience); ; {
		select {
		case e := <-s.dev.Events():
			if seen = append(seen, e); e.Type == want.Type && e.QP == want.QP && e.CQ == want.CQ && e.SRQ == want.SRQ {
				return
			}
		case <-timeout:
			s.r.Fatalf("no event %+v among %+v", want, seen)
		}
	}
}

// noEvent checks that no event of a type comes.
func (s *side) noEvent(typ v.EventType) {
	s.r.Helper()
	for settle(); len(s.dev.Events()) > 0; {
		if e := <-s.dev.Events(); e.Type == typ {
			s.r.Fatalf("got event %+v", e)
		}
	}
}
