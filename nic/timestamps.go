//go:build linux && (amd64 || arm64)

package nic

import (
	"errors"
	"math/bits"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

// pollStamped polls a CQ with timestamps. rdma-core hands those out only
// through its iterator, which takes a foreign call for each field.
func (q *cq) pollStamped(out []driver.Completion) (n int, err error) {
	if len(out) == 0 {
		return 0, nil
	}
	x, c := q.c.Tail(), abi.Addr(q.c)
	read := func(f abi.Func) uint32 { return uint32(q.args.Call(f, c, 0, 0)) }
	if err = abi.Status(q.args.Call(x.Start, c, abi.Addr(&q.pollAttr), 0)); err == nil {
		defer read(x.End)
	}
	for ; err == nil; err = abi.Status(uintptr(read(x.Next))) {
		wc, ticks := abi.WC{ID: x.ID, Status: x.Status, QPN: read(x.QPN)}, uint64(0)
		if wc.Status != 0 {
			wc.VendorErr = read(x.VendorErr)
		} else {
			ticks = uint64(q.args.Call(x.Timestamp, c, 0, 0))
			if wc.Opcode = read(x.Opcode); wc.Opcode&uint32(driver.KindReceive) != 0 {
				wc.Len, wc.Flags, wc.Imm, wc.SourceQPN = read(x.Len), read(x.Flags), read(x.Imm), read(x.SourceQPN)
				wc.SourceLID, wc.ServiceLevel = uint16(read(x.SourceLID)), uint8(read(x.ServiceLevel))
			}
		}
		if q.translate(&wc, &out[n]) {
			out[n].Timestamp = nanoseconds(ticks, q.dev.clockKHz)
			if n++; n == len(out) {
				break
			}
		}
	}
	if errors.Is(err, syscall.ENOENT) {
		err = nil
	}
	return n, err
}

// nanoseconds converts a count of the device's clock, modulo 2^64.
func nanoseconds(ticks, kHz uint64) uint64 {
	hi, lo := bits.Mul64(ticks, 1e6)
	ns, _ := bits.Div64(hi%kHz, lo, kHz)
	return ns
}
