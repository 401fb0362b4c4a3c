package driver

import (
	"errors"
	"slices"
	"strings"
	"testing"
)

const (
	rcInit = MaskState | MaskPKeyIndex | MaskPort | MaskAccess
	ucRTR  = MaskState | MaskAddress | MaskPathMTU | MaskDestQPN | MaskRecvPSN
	rcRTR  = ucRTR | MaskResponderDepth | MaskMinRNRTimer
	rcRTS  = MaskState | MaskSendPSN | MaskTimeout | MaskRetryCount | MaskRNRRetry | MaskReadDepth
)

func TestWhichMovesExist(t *testing.T) {
	next := map[QPState][]QPState{
		StateReset: {StateReset, StateInit},
		StateInit:  {StateReset, StateInit, StateRTR, StateError},
		StateRTR:   {StateReset, StateRTS, StateError},
		StateRTS:   {StateReset, StateRTS, StateSQD, StateError},
		StateSQD:   {StateReset, StateRTS, StateSQD, StateError},
		StateSQE:   {StateReset, StateRTS, StateError},
		StateError: {StateReset, StateError},
	}
	for from, legal := range next {
		for to := range StateError + 2 {
			for _, typ := range []QPType{RC, UC, UD} {
				err := CheckTransition(typ, from, &QPAttrs{State: to}, MaskState)
				if exists := !errors.Is(err, ErrState); exists != slices.Contains(legal, to) {
					t.Errorf("%v: %v to %v: %v", typ, from, to, err)
				}
				if err != nil && !errors.Is(err, ErrInvalid) {
					t.Errorf("%v does not match ErrInvalid", err)
				}
			}
		}
	}
}

func TestTransitionAttributes(t *testing.T) {
	rtr := QPAttrs{State: StateRTR, PathMTU: 1024}
	for _, c := range []struct {
		typ   QPType
		from  QPState
		attrs QPAttrs
		mask  QPMask
		want  string
	}{
		{RC, StateReset, QPAttrs{State: StateInit}, rcInit, ""},
		{UD, StateReset, QPAttrs{State: StateInit}, rcInit, "RESET to INIT needs QKey and does not allow Access"},
		{RC, StateInit, rtr, rcRTR, ""},
		{UC, StateInit, rtr, ucRTR, ""},
		{UD, StateInit, rtr, MaskState, ""},
		{RC, StateInit, rtr, rcRTR &^ MaskPathMTU, "INIT to RTR needs PathMTU"},
		{UC, StateInit, rtr, rcRTR, "does not allow MinRNRTimer, ResponderDepth"},
		{RC, StateRTR, QPAttrs{State: StateRTS}, rcRTS, ""},
		{RC, StateRTS, QPAttrs{State: StateSQD}, MaskState | MaskNotifyDrained, ""},
		{RC, StateRTS, QPAttrs{State: StateError}, MaskState | MaskPort, "RTS to ERR does not allow Port"},
		{UD, StateSQE, QPAttrs{State: StateRTS}, MaskState | MaskQKey, ""},
		// Without MaskState, State is not looked at.
		{RC, StateRTS, QPAttrs{State: StateInit}, MaskMinRNRTimer, ""},
		{RC, StateRTS, QPAttrs{State: StateSQD}, MaskTimeout, "RTS to RTS does not allow Timeout"},
		{RC, StateSQD, QPAttrs{}, MaskTimeout, ""},
		// Values count only where the mask selects them.
		{RC, StateReset, QPAttrs{State: StateInit, RetryCount: 9}, rcInit, ""},
		{RC, StateInit, QPAttrs{State: StateRTR, PathMTU: 1500}, rcRTR, "PathMTU is 1500"},
		{RC, StateInit, QPAttrs{State: StateRTR, PathMTU: 256, DestQPN: 1 << 24}, rcRTR, "DestQPN is 16777216"},
		{RC, StateRTR, QPAttrs{State: StateRTS, RetryCount: 8}, rcRTS, "RetryCount is 8, above 7"},
		{RC, StateRTR, QPAttrs{State: StateRTS, Timeout: 32}, rcRTS, "Timeout is 32"},
		{RC, StateSQD, QPAttrs{Address: Address{ServiceLevel: 16}}, MaskAddress, "Address.ServiceLevel is 16"},
		{9, StateReset, QPAttrs{}, MaskState, "QPType(9)"},
	} {
		err := CheckTransition(c.typ, c.from, &c.attrs, c.mask)
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%v from %v with %v: got %v, want %q", c.typ, c.from, c.mask, err, c.want)
		}
	}
}

func TestNames(t *testing.T) {
	for want, got := range map[string]string{
		"LocalWrite|RemoteRead|0x100": (LocalWrite | RemoteRead | 0x100).String(),
		"none":                        Access(0).String(),
		"retries exceeded":            StatusRetriesExceeded.Error(),
		"Status(3)":                   Status(3).String(),
		"Kind(255)":                   Kind(255).String(),
		"SQD":                         StateSQD.String(),
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
