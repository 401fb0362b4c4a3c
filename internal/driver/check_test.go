package driver

import (
	"errors"
	"math"
	"testing"
)

var testCaps = QPCaps{SendSGEs: 2, Inline: 16}

type someAH struct{ AH }

func TestCheckRequest(t *testing.T) {
	of := func(n int) Span { return Span{Len: n} }
	for name, c := range map[string]struct {
		typ         QPType
		r           Request
		spans, size int
		want        error
	}{
		"empty":                 {RC, Request{Op: OpSend}, 0, 0, nil},
		"empty spans skipped":   {RC, Request{Op: OpWrite, More: []Span{of(3), {}, of(4)}}, 2, 7, nil},
		"longest":               {RC, Request{Op: OpRead, Local: of(MaxMessage)}, 1, MaxMessage, nil},
		"inline":                {UC, Request{Op: OpWrite, Inline: make([]byte, 16)}, 0, 16, nil},
		"atomic":                {RC, Request{Op: OpFetchAdd, Local: of(8)}, 1, 8, nil},
		"datagram":              {UD, Request{Op: OpSendImm, To: &Destination{AH: someAH{}}}, 0, 0, nil},
		"key":                   {UC, Request{Op: OpConfigureKey, Key: &KeyWork{}}, 0, 0, nil},
		"unknown opcode":        {RC, Request{Op: 10}, 0, 0, ErrInvalid},
		"unknown transport":     {0, Request{Op: OpSend}, 0, 0, ErrInvalid},
		"read on UC":            {UC, Request{Op: OpRead}, 0, 0, ErrInvalid},
		"write on UD":           {UD, Request{Op: OpWrite, To: &Destination{AH: someAH{}}}, 0, 0, ErrInvalid},
		"no destination":        {UD, Request{Op: OpSend}, 0, 0, ErrInvalid},
		"no handle":             {UD, Request{Op: OpSend, To: &Destination{}}, 0, 0, ErrInvalid},
		"no key work":           {RC, Request{Op: OpBindWindow}, 0, 0, ErrInvalid},
		"no window":             {RC, Request{Op: OpBindWindow, Key: &KeyWork{}}, 0, 0, ErrInvalid},
		"invalidate with data":  {RC, Request{Op: OpLocalInvalidate, Local: of(1)}, 0, 0, ErrInvalid},
		"inline read":           {RC, Request{Op: OpRead, Inline: []byte{1}}, 0, 0, ErrInvalid},
		"inline and spans":      {RC, Request{Op: OpSend, Inline: []byte{1}, Local: of(1)}, 0, 0, ErrInvalid},
		"short atomic":          {RC, Request{Op: OpCompareSwap, Local: of(4)}, 0, 0, ErrInvalid},
		"split atomic":          {RC, Request{Op: OpCompareSwap, Local: of(4), More: []Span{of(4)}}, 0, 0, ErrInvalid},
		"negative":              {RC, Request{Op: OpSend, Local: of(9), More: []Span{of(-1)}}, 0, 0, ErrInvalid},
		"too long":              {RC, Request{Op: OpSend, Local: of(MaxMessage), More: []Span{of(1)}}, 0, 0, ErrLimit},
		"sum that wraps around": {RC, Request{Op: OpSend, Local: of(2), More: []Span{of(math.MaxInt), of(math.MaxInt)}}, 0, 0, ErrLimit},
		"too many spans":        {RC, Request{Op: OpSend, More: []Span{of(1), of(1), of(1)}}, 0, 0, ErrTooManySGEs},
		"too much inline":       {RC, Request{Op: OpSend, Inline: make([]byte, 17)}, 0, 0, ErrInlineTooLong},
	} {
		spans, size, err := CheckRequest(c.typ, &testCaps, &c.r)
		if spans != c.spans || size != c.size || !errors.Is(err, c.want) {
			t.Errorf("%s: got %d, %d, %v; want %d, %d, %v", name, spans, size, err, c.spans, c.size, c.want)
		}
	}
}

func TestCheckReceive(t *testing.T) {
	two := Receive{Local: Span{Len: 1}, More: []Span{{}, {Len: 2}}}
	if n, err := CheckReceive(2, &two); n != 2 || err != nil {
		t.Errorf("two spans: %d, %v", n, err)
	}
	_, err := CheckReceive(1, &two)
	if limit, ok := errors.AsType[*LimitError](err); !ok || !errors.Is(err, ErrTooManySGEs) || limit.Limit != 1 || limit.Asked != 2 {
		t.Errorf("one too many: %v", err)
	}
	if _, err := CheckReceive(2, &Receive{Local: Span{Len: -1}}); !errors.Is(err, ErrInvalid) {
		t.Errorf("negative: %v", err)
	}
}

func TestChecksDoNotAllocate(t *testing.T) {
	if n := testing.AllocsPerRun(100, func() {
		_, _, _ = CheckRequest(RC, &testCaps, &Request{Op: OpSend, Local: Span{Len: 8}})
		_, _ = CheckReceive(1, &Receive{Local: Span{Len: 8}})
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func BenchmarkCheckRequest(b *testing.B) {
	r := &Request{Op: OpSend, Local: Span{Len: 8}}
	for b.Loop() {
		_, _, _ = CheckRequest(RC, &testCaps, r)
	}
}
