//go:build linux && (amd64 || arm64)

package nic

import (
	"sort"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/nic/internal/abi"
)

// probe tries out what the verbs have no query for.
func (a *adapter) probe() error {
	pd, err := abi.Verbs.AllocPD.New(abi.Ref(a.ctx))
	if err != nil {
		return a.failed("a PD", err)
	}
	defer abi.Verbs.DeallocPD.Run(pd)
	cq, err := abi.Verbs.CreateCQ.New(abi.Ref(a.ctx), 4, 0, 0, 0)
	if err != nil {
		return a.noMemory("a CQ", 0, err)
	}
	defer abi.Verbs.DestroyCQ.Run(cq)

	try := func(typ driver.QPType, inline int, use func(qp uintptr)) bool {
		init := abi.QPInit{
			SendCQ: cq, RecvCQ: cq, Type: int32(typ), SendDepth: 1, RecvDepth: 1, SendSGEs: 1, RecvSGEs: 1, Inline: uint32(inline),
		}
		qp, err := abi.Verbs.CreateQP.New(pd, abi.Ref(&init))
		if err != nil {
			return false
		}
		defer abi.Verbs.DestroyQP.Run(qp)
		if use != nil {
			use(qp)
		}
		return true
	}
	f := &a.attrs.Features
	f.ResizeCQ = abi.Verbs.ResizeCQ.Do(cq, 64) == nil
	f.UC = try(driver.UC, 0, nil)
	f.UD = try(driver.UD, 0, func(qp uintptr) { f.Drain = drains(qp) })
	f.Multicast = f.Multicast && f.UD
	const step, most = 4, 1024
	a.attrs.Limits.Inline = step * sort.Search(most/step, func(i int) bool { return !try(driver.RC, (i+1)*step, nil) })
	return nil
}

// drains reports whether a UD QP, which needs no peer, can reach StateSQD.
func drains(qp uintptr) bool {
	for _, step := range []struct {
		state driver.QPState
		mask  driver.QPMask
	}{
		{driver.StateInit, driver.MaskPKeyIndex | driver.MaskPort | driver.MaskQKey},
		{driver.StateRTR, 0}, {driver.StateRTS, driver.MaskSendPSN}, {driver.StateSQD, 0},
	} {
		attr := abi.QPAttr{State: int32(step.state), Port: 1}
		if abi.Verbs.ModifyQP.Do(qp, abi.Ref(&attr), int(driver.MaskState|step.mask)) != nil {
			return false
		}
	}
	return true
}
