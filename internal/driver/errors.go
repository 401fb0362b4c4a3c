package driver

import (
	"errors"
	"fmt"
)

// The causes that errors wrap.
var (
	ErrClosed      = errors.New("closed")
	ErrBusy        = errors.New("still in use")
	ErrInvalid     = errors.New("invalid argument")
	ErrUnsupported = errors.ErrUnsupported
	ErrNoDevice    = errors.New("no such device")
	ErrState       = errors.New("wrong QP state")
	ErrKeyInUse    = errors.New("key is in use")
	ErrBadMemory   = errors.New("memory is not mapped with the access asked for")
	ErrOverrun     = errors.New("completion queue overran")

	// These come inside a LimitError.
	ErrLimit         = errors.New("limit exceeded")
	ErrQueueFull     = errors.New("queue is full")
	ErrTooManySGEs   = errors.New("too many scatter/gather entries")
	ErrInlineTooLong = errors.New("too much inline data")
	ErrPoolFull      = errors.New("queue memory pool is full")

	ErrAddrInUse    = errors.New("address is in use")
	ErrNoListener   = errors.New("nothing listens there")
	ErrRejected     = errors.New("connection rejected")
	ErrNoAnswer     = errors.New("peer does not answer")
	ErrDisconnected = errors.New("peer disconnected")
	ErrPeerLost     = errors.New("peer is gone")
)

// A LimitError is a request for more than a limit allows. It matches ErrLimit
// and its own Err.
type LimitError struct {
	// Err is a more exact cause than ErrLimit, or nil.
	Err error
	// Name names the limit, as in "QPConfig.SendDepth" or "Limits.QPs".
	Name string
	// Limit is the largest value allowed, and Asked the value that was needed.
	Limit, Asked int
}

func (e *LimitError) Error() string {
	cause := e.Err
	if cause == nil {
		cause = ErrLimit
	}
	return fmt.Sprintf("%v: %s is %d, need %d", cause, e.Name, e.Limit, e.Asked)
}

// Is matches ErrLimit.
func (e *LimitError) Is(target error) bool { return target == ErrLimit }

func (e *LimitError) Unwrap() error { return e.Err }

// CheckLimit returns a LimitError if asked exceeds limit, and ErrInvalid if it is negative.
func CheckLimit(name string, limit, asked int) error {
	switch {
	case asked < 0:
		return Invalid("%d is negative (%s)", asked, name)
	case asked > limit:
		return &LimitError{Name: name, Limit: limit, Asked: asked}
	}
	return nil
}

// An UnsupportedError names a feature that a device lacks. It matches ErrUnsupported.
type UnsupportedError struct {
	Device, Feature string
}

func (e *UnsupportedError) Error() string {
	return fmt.Sprintf("%s does not support %s", e.Device, e.Feature)
}

func (e *UnsupportedError) Unwrap() error { return ErrUnsupported }

// A RejectError is a connection request that the listener refused. It matches ErrRejected.
type RejectError struct {
	// Reason is the connection manager's code; 28 means the program said no.
	Reason int
	// Data is the listener's private data, padded with zeros.
	Data []byte
}

func (e *RejectError) Error() string {
	if e.Reason == 28 {
		return fmt.Sprintf("%v by the listening program", ErrRejected)
	}
	return fmt.Sprintf("%v by the peer's connection manager (reason %d)", ErrRejected, e.Reason)
}

func (e *RejectError) Unwrap() error { return ErrRejected }

// Invalid returns an error that matches ErrInvalid.
func Invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}
