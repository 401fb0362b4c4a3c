//go:build dropin

package main

// #include "abi.h"
import "C"

import (
	"math/bits"
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// pollBatch is how many completions are converted at a time.
const pollBatch = 32

type completionQueue struct {
	driver.CQ
	mu      sync.Mutex
	scratch [pollBatch]driver.Completion
}

//export vb_create_cq
func vb_create_cq(ctx *C.struct_verbs_context, c *C.struct_ibv_cq, timestamps C.int) C.int {
	cq, ch := &completionQueue{}, find[*channel](c.channel)
	if ch == nil && c.channel != nil {
		return errno(errStale)
	}
	o := &object{value: cq, ctx: find[*session](ctx), rank: rankQueue}
	cfg := driver.CQConfig{Size: int(c.cqe), Timestamps: flag(timestamps), Owner: o, Notify: func() {
		if ch != nil {
			ch.push(o, nil)
		}
	}}
	o.close = func() error {
		err := cq.Close()
		if err == nil && ch != nil {
			ch.purge(o)
		}
		return err
	}
	var err error
	if cq.CQ, err = device.NewCQ(cfg); err != nil {
		return errno(err)
	}
	c.cqe, c.handle = C.int(cq.Size()), adopt(c, o)
	return 0
}

//export vb_resize_cq
func vb_resize_cq(c *C.struct_ibv_cq, size C.int) C.int {
	cq := find[*completionQueue](c)
	err := cq.Resize(int(size))
	c.cqe = C.int(cq.Size())
	return errno(err)
}

//export vb_arm_cq
func vb_arm_cq(c *C.struct_ibv_cq, solicitedOnly C.int) C.int {
	if err := find[*completionQueue](c).Arm(flag(solicitedOnly)); !exiting.Load() {
		return errno(err)
	}
	return 0
}

//export vb_next_cq_event
func vb_next_cq_event(c *C.struct_ibv_comp_channel, cq **C.struct_ibv_cq) C.int {
	about, _, ok := find[*channel](c).pop()
	if !ok {
		return C.ENOMSG
	}
	*as[uintptr](cq) = uintptr(about.c)
	return 0
}

//export vb_poll_cq
func vb_poll_cq(c *C.struct_ibv_cq, room C.int, list *C.struct_ibv_wc, stamps *C.uint64_t) C.int {
	cq, out := find[*completionQueue](c), unsafe.Slice(list, max(room, 0))
	var err error
	total, n := 0, pollBatch
	cq.mu.Lock()
	for ; n == pollBatch && total < len(out) && err == nil; total += n {
		n, err = cq.Poll(cq.scratch[:min(pollBatch, len(out)-total)])
		for i := range cq.scratch[:n] {
			putCompletion(&out[total+i], &cq.scratch[i])
			if stamps != nil {
				unsafe.Slice(stamps, room)[total+i] = C.uint64_t(cq.scratch[i].Timestamp)
			}
		}
	}
	cq.mu.Unlock()
	switch {
	case exiting.Load():
		return 0
	case total == 0:
		return -errno(err)
	}
	return C.int(total)
}

func putCompletion(wc *C.struct_ibv_wc, c *driver.Completion) {
	*wc = C.struct_ibv_wc{
		wr_id: C.uint64_t(c.ID), status: uint32(c.Status), opcode: uint32(c.Kind), byte_len: C.uint32_t(c.Len),
		qp_num: C.uint32_t(c.QPN), src_qp: C.uint32_t(c.SourceQPN), wc_flags: C.uint(c.Flags), sl: C.uint8_t(c.ServiceLevel),
	}
	imm := c.Imm
	if c.Flags&driver.HasImm != 0 {
		imm = bigEndian(imm)
	}
	*as[uint32](&wc.anon0) = imm
	if f := c.Failure; f != nil && config.Log != nil {
		config.Log.Info("a request failed", "qpn", c.QPN, "wr_id", c.ID, "status", c.Status, "reason", f.Reason)
	}
}

// bigEndian converts to or from a __be32. Both architectures are little-endian.
func bigEndian(v uint32) uint32 { return bits.ReverseBytes32(v) }
