//go:build linux && (amd64 || arm64)

package nic

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

type mw struct {
	object
	c   *abi.MW
	key uint32
	typ driver.MWType
	// qp last bound a type 2 window. dev.life guards it.
	qp *qp
}

func (p *pd) NewMW(typ driver.MWType) (driver.MW, error) {
	d, w := p.dev, &mw{typ: typ}
	if typ != driver.MWType1 && typ != driver.MWType2 {
		return nil, driver.Invalid("there is no window type %d", typ)
	}
	what := fmt.Sprintf("type %d windows", typ)
	if f := d.attrs.Features; typ == driver.MWType1 && !f.WindowsType1 || typ == driver.MWType2 && !f.WindowsType2 {
		return nil, d.unsupported(what)
	}
	return made[driver.MW](w, d.create(&w.object, kindMW, func() error {
		c, err := d.ctx.AllocMW.New(p.c, int(typ))
		if err == nil {
			w.c = abi.At[abi.MW](c)
			w.key = w.c.RKey
		}
		return d.failed(what, err)
	}, func() error {
		w.leave(nil)
		return d.failed("freeing a window", d.ctx.DeallocMW.Do(abi.Ref(w.c)))
	}, &p.object))
}

func (w *mw) Key() uint32 { return w.key }

// A binding is a type 2 window that a QP has bound. Some devices refuse to
// destroy the QP until it is unbound.
type binding struct {
	window      *mw
	invalidated bool // as far as the QP has seen
}

// bound records a posted bind. It needs dev.life exclusively, and q.send.mu.
func (q *qp) bound(w *mw, key uint32) {
	if w.c.RKey = key; w.typ != driver.MWType2 {
		return
	}
	w.leave(q)
	if w.qp = q; q.bindings == nil {
		q.bindings = map[uint32]binding{}
	}
	q.bindings[key>>8] = binding{window: w}
}

// leave makes the QP that last bound w forget it, unless that is stay.
func (w *mw) leave(stay *qp) {
	if q := w.qp; q != nil && q != stay {
		q.send.mu.Lock()
		defer q.send.mu.Unlock()
		delete(q.bindings, w.key>>8)
		w.qp = nil
	}
}

// invalidated needs q.send.mu.
func (q *qp) invalidated(key uint32) {
	if b, ok := q.bindings[key>>8]; ok {
		q.bindings[key>>8] = binding{b.window, true}
	}
}

// closeWindows closes the windows that q has bound, with or without those that seem invalidated.
func (q *qp) closeWindows(all bool) {
	var windows []*mw
	q.send.mu.Lock()
	for _, b := range q.bindings {
		if all || !b.invalidated {
			windows = append(windows, b.window)
		}
	}
	q.send.mu.Unlock()
	for _, w := range windows {
		_ = w.close() // a failure shows when the QP is destroyed
	}
}
