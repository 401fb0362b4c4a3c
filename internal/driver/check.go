package driver

// MaxMessage is the length of the longest message, and of the longest span.
const MaxMessage = 1 << 31

// An opRule says which transports have an opcode and what its requests hold.
type opRule uint8

const (
	mayInline opRule = 1 << 0
	isAtomic  opRule = 1 << 1
	onRC      opRule = 1 << RC
	onUC      opRule = 1 << UC
	onUD      opRule = 1 << UD
	noData    opRule = 1 << 5
	needsKey  opRule = 1 << 6

	onAny = onRC | onUC | onUD
)

var opRules = [256]opRule{
	OpSend:            onAny | mayInline,
	OpSendImm:         onAny | mayInline,
	OpWrite:           onRC | onUC | mayInline,
	OpWriteImm:        onRC | onUC | mayInline,
	OpSendInvalidate:  onRC | onUC | mayInline,
	OpAtomicWrite:     onRC | mayInline,
	OpRead:            onRC,
	OpCompareSwap:     onRC | isAtomic,
	OpFetchAdd:        onRC | isAtomic,
	OpLocalInvalidate: onRC | onUC | noData,
	OpBindWindow:      onRC | onUC | noData | needsKey,
	OpConfigureKey:    onRC | onUC | noData | needsKey,
}

// CheckRequest makes the checks that every device makes when r is posted. It
// returns the number of spans that are not empty and the bytes that r moves,
// inline ones included. It allocates only an error.
func CheckRequest(t QPType, caps *QPCaps, r *Request) (spans, size int, err error) {
	rule := opRules[r.Op]
	if rule&onAny&(1<<t) == 0 {
		return 0, 0, Invalid("a QP of type %v cannot do %v", t, r.Op)
	}
	spans, total, ok := measure(&r.Local, r.More)
	inline := len(r.Inline)
	switch {
	case !ok || total > MaxMessage:
		err = lengthError(&r.Local, r.More, total)
	case spans > caps.SendSGEs:
		err = &LimitError{Err: ErrTooManySGEs, Name: "QPConfig.SendSGEs", Limit: caps.SendSGEs, Asked: spans}
	case inline != 0 && rule&mayInline == 0:
		err = Invalid("%v takes no inline data", r.Op)
	case inline != 0 && spans != 0:
		err = Invalid("%v has both inline data and spans", r.Op)
	case inline > caps.Inline:
		err = &LimitError{Err: ErrInlineTooLong, Name: "QPConfig.Inline", Limit: caps.Inline, Asked: inline}
	case t == UD && (r.To == nil || r.To.AH == nil):
		err = Invalid("a datagram needs Request.To")
	case rule&(isAtomic|noData) != 0:
		err = checkSpecial(rule, r, spans, total)
	}
	if err != nil {
		return 0, 0, err
	}
	return spans, int(total) + inline, nil
}

func checkSpecial(rule opRule, r *Request, spans int, total uint64) error {
	switch {
	case rule&isAtomic != 0 && (spans != 1 || total != 8):
		return Invalid("%v needs one span of 8 bytes for the old value, not %d bytes in %d", r.Op, total, spans)
	case rule&noData != 0 && spans != 0:
		return Invalid("%v moves no data", r.Op)
	case rule&needsKey != 0 && r.Key == nil, r.Op == OpBindWindow && r.Key.Window == nil:
		return Invalid("a %v request must be made by the window or key concerned", r.Op)
	}
	return nil
}

// CheckReceive is CheckRequest for a receive on a queue that takes maxSGEs spans.
func CheckReceive(maxSGEs int, r *Receive) (spans int, err error) {
	spans, total, ok := measure(&r.Local, r.More)
	if !ok {
		return 0, lengthError(&r.Local, r.More, total)
	}
	if spans > maxSGEs {
		return 0, &LimitError{Err: ErrTooManySGEs, Name: "the receive queue's SGE count", Limit: maxSGEs, Asked: spans}
	}
	return spans, nil
}

// measure reports !ok if a span's length is negative or above MaxMessage.
func measure(first *Span, more []Span) (spans int, total uint64, ok bool) {
	total = uint64(first.Len)
	longest := total
	if total != 0 {
		spans = 1
	}
	for i := range more {
		if n := uint64(more[i].Len); n != 0 {
			spans++
			total += n
			longest = max(longest, n)
		}
	}
	return spans, total, longest <= MaxMessage
}

func lengthError(first *Span, more []Span, total uint64) error {
	shortest, longest := first.Len, first.Len
	for _, s := range more {
		shortest, longest = min(shortest, s.Len), max(longest, s.Len)
	}
	if shortest < 0 {
		return Invalid("a span's length is %d", shortest)
	}
	return &LimitError{Name: "Limits.MessageSize", Limit: MaxMessage, Asked: max(longest, int(total))}
}
