package verbena

import (
	"cmp"
	"errors"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A QP is a queue pair: a send queue and a receive queue.
type QP struct {
	drv            driver.QP
	pd             *PD
	sendCQ, recvCQ *CQ
	srq            *SRQ
	conn           *Conn    // if Dial or Accept made the QP
	ud             *udState // if it is a UD QP

	inPD, inSendCQ, inRecvCQ, inSRQ member[*QP]

	life                   life
	typ                    QPType
	pooled                 bool
	ownsSendCQ, ownsRecvCQ bool // the CQ is conn's own
}

// QPConfig describes a queue pair. Only SendCQ is required. A size of zero is
// the default, and a negative one means none.
type QPConfig struct {
	Type   QPType // RC by default
	SendCQ *CQ
	RecvCQ *CQ  // SendCQ by default
	SRQ    *SRQ // takes the place of the QP's own receive queue

	SendDepth, RecvDepth int // entries in each queue; 128 by default
	SendSGEs, RecvSGEs   int // spans in one entry; 2 by default
	Inline               int // bytes of Request.Inline; 64 by default

	// Pooled makes the queues borrow their memory from the device's pool while
	// they are busy, so that an idle QP costs very little. See PoolConfig.
	Pooled bool
}

const (
	defaultDepth  = 128
	defaultSGEs   = 2
	defaultInline = 64
)

// sizeOr applies the convention that zero is the default and a negative size is none.
func sizeOr(n, def int) int { return max(0, cmp.Or(n, def)) }

// NewQP makes a queue pair in StateReset. [QP.Connect] or [QP.Activate] makes it ready.
func (pd *PD) NewQP(cfg QPConfig) (*QP, error) {
	qp := new(QP)
	return made(qp, "new QP", qp.open(pd, cfg))
}

func (qp *QP) open(pd *PD, cfg QPConfig) error {
	qp.pd, qp.sendCQ, qp.recvCQ, qp.srq = pd, cfg.SendCQ, cmp.Or(cfg.RecvCQ, cfg.SendCQ), cfg.SRQ
	qp.typ, qp.pooled = cmp.Or(cfg.Type, RC), cfg.Pooled
	dev := pd.dev
	switch {
	case qp.typ < RC || qp.typ > UD:
		return driver.Invalid("unknown transport %v", qp.typ)
	case qp.sendCQ == nil:
		return driver.Invalid("QPConfig.SendCQ is not set")
	case qp.sendCQ.dev != dev || qp.recvCQ.dev != dev || qp.srq != nil && qp.srq.pd.dev != dev:
		return driver.Invalid("a CQ or the SRQ belongs to another device")
	case qp.typ == UD:
		qp.ud = &udState{groups: map[driver.GID]holders{}}
	}
	limits := &dev.attrs.Limits
	depth, sges := min(defaultDepth, limits.QueueDepth), min(defaultSGEs, limits.SGEs)
	want := driver.QPConfig{
		Type: driver.QPType(qp.typ), SendCQ: qp.sendCQ.drv, RecvCQ: qp.recvCQ.drv, Pooled: cfg.Pooled, Owner: qp,
		Caps: driver.QPCaps{
			SendDepth: sizeOr(cfg.SendDepth, depth), SendSGEs: sizeOr(cfg.SendSGEs, sges),
			Inline: sizeOr(cfg.Inline, min(defaultInline, limits.Inline)),
		},
	}
	if qp.srq != nil {
		want.SRQ = qp.srq.drv
	} else {
		want.Caps.RecvDepth, want.Caps.RecvSGEs = sizeOr(cfg.RecvDepth, depth), sizeOr(cfg.RecvSGEs, sges)
	}
	return qp.life.begin(func() (err error) {
		err = ErrClosed
		if qp.joinParents() {
			qp.drv, err = pd.drv.NewQP(want)
		}
		if err != nil {
			qp.leaveParents()
		}
		return err
	})
}

func (qp *QP) joinParents() bool {
	return qp.pd.qps.add(&qp.inPD, qp) && qp.sendCQ.qps.add(&qp.inSendCQ, qp) && qp.recvCQ.qps.add(&qp.inRecvCQ, qp) &&
		(qp.srq == nil || qp.srq.qps.add(&qp.inSRQ, qp))
}

func (qp *QP) leaveParents() {
	qp.pd.qps.remove(&qp.inPD)
	qp.sendCQ.qps.remove(&qp.inSendCQ)
	qp.recvCQ.qps.remove(&qp.inRecvCQ)
	if qp.srq != nil {
		qp.srq.qps.remove(&qp.inSRQ)
	}
}

// Num returns the QP's number, as in Completion.QPN.
func (qp *QP) Num() uint32 { return qp.drv.Num() }

// PD returns the QP's protection domain.
func (qp *QP) PD() *PD { return qp.pd }

// Conn returns the connection that the QP belongs to, or nil if NewQP made it.
func (qp *QP) Conn() *Conn { return qp.conn }

// Config returns the QP's configuration with its actual sizes, which may be
// larger than those asked for. The CQs that a Conn keeps to itself are left out.
func (qp *QP) Config() QPConfig {
	c := qp.drv.Caps()
	cfg := QPConfig{
		Type: qp.typ, SRQ: qp.srq, Pooled: qp.pooled,
		SendDepth: c.SendDepth, RecvDepth: c.RecvDepth, SendSGEs: c.SendSGEs, RecvSGEs: c.RecvSGEs, Inline: c.Inline,
	}
	if !qp.ownsSendCQ {
		cfg.SendCQ = qp.sendCQ
	}
	if !qp.ownsRecvCQ {
		cfg.RecvCQ = qp.recvCQ
	}
	return cfg
}

// onEvent runs under the driver's locks.
func (qp *QP) onEvent(t EventType) {
	if qp.conn != nil && (t == EventQPFatal || t == EventQPInvalidRequest || t == EventQPAccessError) {
		qp.conn.end(&brokenError{t})
	}
}

// Close closes the QP, and its Conn if it has one. Outstanding work is
// discarded without completions; to get those, first move the QP to StateError.
func (qp *QP) Close() error {
	var before, after error
	if qp.ud != nil {
		before = qp.ud.close(qp.drv)
	}
	if qp.conn != nil {
		qp.conn.end(ErrClosed)
	}
	err := qp.life.end(func() error {
		defer qp.leaveParents()
		if qp.conn != nil {
			before = qp.conn.disconnect()
		}
		return wrap("close QP", qp.drv.Close())
	})
	if qp.conn != nil {
		after = qp.conn.freeQueues()
	}
	return errors.Join(before, err, after)
}
