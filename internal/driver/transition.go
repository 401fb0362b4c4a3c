package driver

import (
	"fmt"
	"strings"
)

// A transition gives, for each transport, the attributes that a change of
// state needs and those that it also allows.
type transition struct {
	needs, allows byType
}

type byType [UD + 1]QPMask

const (
	portAttrs  = MaskPKeyIndex | MaskPort
	peerAttrs  = MaskAddress | MaskPathMTU | MaskDestQPN | MaskRecvPSN
	retryAttrs = MaskTimeout | MaskRetryCount | MaskRNRRetry
	pathAttrs  = MaskAccess | MaskAltPath | MaskPathMigState
)

var (
	initAttrs = byType{RC: portAttrs | MaskAccess, UC: portAttrs | MaskAccess, UD: portAttrs | MaskQKey}
	liveAttrs = byType{
		RC: MaskCurState | pathAttrs | MaskMinRNRTimer,
		UC: MaskCurState | pathAttrs,
		UD: MaskCurState | MaskQKey,
	}
)

// transitions leaves out the moves to RESET and ERR, which take no attributes.
var transitions = map[[2]QPState]transition{
	{StateReset, StateInit}: {needs: initAttrs},
	{StateInit, StateInit}:  {allows: initAttrs},
	{StateInit, StateRTR}: {
		needs: byType{RC: peerAttrs | MaskResponderDepth | MaskMinRNRTimer, UC: peerAttrs},
		allows: byType{
			RC: MaskPKeyIndex | MaskAccess | MaskAltPath,
			UC: MaskPKeyIndex | MaskAccess | MaskAltPath,
			UD: MaskPKeyIndex | MaskQKey,
		},
	},
	{StateRTR, StateRTS}: {
		needs:  byType{RC: MaskSendPSN | retryAttrs | MaskReadDepth, UC: MaskSendPSN, UD: MaskSendPSN},
		allows: liveAttrs,
	},
	{StateRTS, StateRTS}: {allows: liveAttrs},
	{StateRTS, StateSQD}: {allows: byType{RC: MaskNotifyDrained, UC: MaskNotifyDrained, UD: MaskNotifyDrained}},
	{StateSQD, StateRTS}: {allows: liveAttrs},
	{StateSQD, StateSQD}: {allows: byType{
		RC: portAttrs | MaskAddress | pathAttrs | retryAttrs | MaskReadDepth | MaskResponderDepth | MaskMinRNRTimer,
		UC: MaskPKeyIndex | MaskAddress | pathAttrs,
		UD: MaskPKeyIndex | MaskQKey,
	}},
	{StateSQE, StateRTS}: {allows: byType{UC: MaskCurState | MaskAccess, UD: MaskCurState | MaskQKey}},
}

// CheckTransition says whether a QP of type t in state from may take the
// attributes that mask selects. Without MaskState the state stays. Every error
// matches ErrInvalid, and one for a move that does not exist also ErrState.
// Limits that depend on the device, such as its ports, are the caller's to check.
func CheckTransition(t QPType, from QPState, a *QPAttrs, mask QPMask) error {
	if t < RC || t > UD {
		return Invalid("unknown transport %v", t)
	}
	to := from
	if mask&MaskState != 0 {
		to = a.State
	}
	rule, ok := transitions[[2]QPState{from, to}]
	if !ok && to != StateReset && (to != StateError || from == StateReset) {
		return fmt.Errorf("%w: %w: a QP cannot go from %v to %v", ErrInvalid, ErrState, from, to)
	}
	var faults []string
	if missing := rule.needs[t] &^ mask; missing != 0 {
		faults = append(faults, "needs "+missing.String())
	}
	if forbidden := mask &^ (MaskState | rule.needs[t] | rule.allows[t]); forbidden != 0 {
		faults = append(faults, "does not allow "+forbidden.String())
	}
	if faults != nil {
		return Invalid("%v to %v %s (%v QP)", from, to, strings.Join(faults, " and "), t)
	}
	return checkValues(a, mask)
}

func checkValues(a *QPAttrs, mask QPMask) error {
	if m := a.PathMTU; mask&MaskPathMTU != 0 && (m < 256 || m > 4096 || m&(m-1) != 0) {
		return Invalid("PathMTU is %d, not 256, 512, 1024, 2048 or 4096", m)
	}
	const bits24 = 1<<24 - 1
	for _, v := range [...]struct {
		attr       QPMask
		field      string
		value, max uint32
	}{
		{MaskDestQPN, "", a.DestQPN, bits24},
		{MaskRecvPSN, "", a.RecvPSN, bits24},
		{MaskSendPSN, "", a.SendPSN, bits24},
		{MaskTimeout, "", uint32(a.Timeout), 31},
		{MaskMinRNRTimer, "", uint32(a.MinRNRTimer), 31},
		{MaskRetryCount, "", uint32(a.RetryCount), 7},
		{MaskRNRRetry, "", uint32(a.RNRRetry), 7},
		{MaskAddress, ".ServiceLevel", uint32(a.Address.ServiceLevel), 15},
		{MaskAddress, ".FlowLabel", a.Address.FlowLabel, 1<<20 - 1},
	} {
		if mask&v.attr != 0 && v.value > v.max {
			return Invalid("%v%s is %d, above %d", v.attr, v.field, v.value, v.max)
		}
	}
	return nil
}
