package verbena

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Causes of a refused call.
var (
	ErrClosed      = driver.ErrClosed      // the object, or one that it depends on, is closed
	ErrInvalid     = driver.ErrInvalid     // an argument or a setting makes no sense
	ErrUnsupported = errors.ErrUnsupported // the device lacks a feature; see UnsupportedError
	ErrNoDevice    = driver.ErrNoDevice    // see NoDeviceError
	ErrBusy        = driver.ErrBusy        // requests, windows or keys still use the object
	ErrState       = driver.ErrState       // the QP's state does not allow the call
	ErrKeyInUse    = driver.ErrKeyInUse    // RegionConfig.Key is taken
	ErrBadMemory   = driver.ErrBadMemory   // the buffer is not mapped with the access asked for
	ErrOverrun     = driver.ErrOverrun     // the CQ was too small, and completions were lost
)

// Causes inside a [LimitError].
var (
	ErrLimit         = driver.ErrLimit         // matches every LimitError
	ErrQueueFull     = driver.ErrQueueFull     // poll some completions, then post again
	ErrPoolFull      = driver.ErrPoolFull      // post again once other pooled QPs are idle
	ErrTooManySGEs   = driver.ErrTooManySGEs   // more spans than the queue was made for
	ErrInlineTooLong = driver.ErrInlineTooLong // more inline data than the queue was made for
)

// Causes of a connection's failure or end.
var (
	ErrAddrInUse    = driver.ErrAddrInUse    // something listens there already
	ErrNoListener   = driver.ErrNoListener   // the host answered, but nothing listens on the port
	ErrRejected     = driver.ErrRejected     // the listener said no; see RejectError
	ErrNoAnswer     = driver.ErrNoAnswer     // the host was silent
	ErrDisconnected = driver.ErrDisconnected // the peer closed the connection
	ErrPeerLost     = driver.ErrPeerLost     // the peer vanished without closing it

	// ErrInFlight comes with the context's error from a Conn.Send whose message
	// had been posted already, and will still be delivered.
	ErrInFlight = errors.New("the message is on its way")
)

// A LimitError is a request for more than a limit allows. It matches [ErrLimit] and its own Err.
type LimitError struct {
	Err          error  // a more exact cause, such as ErrQueueFull, or nil
	Name         string // the limit, as in "QPConfig.SendDepth" or "Limits.QPs"
	Limit, Asked int    // the largest value allowed, and the one that was needed
}

func (e *LimitError) Error() string { return (*driver.LimitError)(e).Error() }

// Is matches ErrLimit.
func (e *LimitError) Is(target error) bool { return target == ErrLimit }

func (e *LimitError) Unwrap() error { return e.Err }

// An UnsupportedError names a feature that a device lacks. It matches [ErrUnsupported].
type UnsupportedError struct {
	Device, Feature string
}

func (e *UnsupportedError) Error() string { return (*driver.UnsupportedError)(e).Error() }

func (e *UnsupportedError) Unwrap() error { return ErrUnsupported }

// A RejectError is a connection request that the listener refused. It matches [ErrRejected].
type RejectError struct {
	Reason int    // the connection manager's code; 28 means that the program said no
	Data   []byte // the listener's private data, padded with zeros
}

func (e *RejectError) Error() string { return (*driver.RejectError)(e).Error() }

func (e *RejectError) Unwrap() error { return ErrRejected }

// A NoDeviceError says that no device has the name asked for. It matches [ErrNoDevice].
type NoDeviceError struct {
	Name    string
	Devices []DeviceInfo // what there is

	softwareOnly bool
}

func (e *NoDeviceError) Error() string {
	var have []string
	for _, d := range e.Devices {
		if d.Problem != nil {
			d.Name += " (" + d.Problem.Error() + ")"
		}
		have = append(have, d.Name)
	}
	text := fmt.Sprintf("%v %q; this program has %s", ErrNoDevice, e.Name, strings.Join(have, ", "))
	if e.softwareOnly {
		text += ", and does not import package nic for real adapters"
	}
	return text
}

func (e *NoDeviceError) Unwrap() error { return ErrNoDevice }

// A CompletionError is a request or a receive that failed. It matches its Status.
type CompletionError struct {
	ID     uint64
	Status Status
	Kind   Kind // real adapters leave it undefined
	QPN    uint32

	// The rest is set, where the device knows it, for the failure that broke the QP.
	Peer     netip.Addr
	PeerQPN  uint32
	Answered bool   // the peer had sent this QP a packet at some time
	Retries  int    // attempts after the first
	Reason   string // a phrase such as "unknown local key 0x1234"
}

func (e *CompletionError) Error() string {
	text := fmt.Sprintf("%v on QP %#x: %v", e.Kind, e.QPN, e.Status)
	if e.Reason != "" {
		text += ": " + e.Reason
	}
	switch {
	case !e.Peer.IsValid():
		return text
	case e.Status != StatusRetriesExceeded:
		return fmt.Sprintf("%s (peer %v, QP %#x)", text, e.Peer, e.PeerQPN)
	case e.Answered:
		return fmt.Sprintf("%s: peer %v (QP %#x) stopped answering, after %d retries", text, e.Peer, e.PeerQPN, e.Retries)
	}
	return fmt.Sprintf("%s: peer %v (QP %#x) never answered, after %d retries", text, e.Peer, e.PeerQPN, e.Retries)
}

func (e *CompletionError) Unwrap() error { return e.Status }

// An opError says which call failed, and shows the drivers' error types as this package's.
type opError struct {
	op  string
	err error
}

// wrap returns nil for a nil err.
func wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	if inner, ok := err.(*opError); ok { //nolint:errorlint // only the outermost prefix is redundant
		return &opError{op + ": " + inner.op, inner.err}
	}
	return &opError{op, err}
}

// wrapPost is wrap without its cost for a full queue, which a busy sender meets all the time.
func wrapPost(op string, err error) error {
	if limit, ok := err.(*driver.LimitError); ok { //nolint:errorlint // wrap handles the wrapped ones
		return (*LimitError)(limit)
	}
	return wrap(op, err)
}

func (e *opError) Error() string {
	cause := e.err.Error()
	// A failed completion names its operation itself.
	if strings.HasPrefix(cause, e.op+" on QP ") {
		return "verbena: " + cause
	}
	return "verbena: " + e.op + ": " + cause
}

// Timeout is what net.OpError, url.Error and os.IsTimeout ask of a cause.
func (e *opError) Timeout() bool {
	return errors.Is(e.err, context.DeadlineExceeded) || errors.Is(e.err, ErrNoAnswer)
}

func (e *opError) Unwrap() error { return e.err }

func (e *opError) As(target any) bool {
	switch t := target.(type) {
	case **LimitError:
		return convertAs(e.err, t, func(d *driver.LimitError) *LimitError { return (*LimitError)(d) })
	case **UnsupportedError:
		return convertAs(e.err, t, func(d *driver.UnsupportedError) *UnsupportedError { return (*UnsupportedError)(d) })
	case **RejectError:
		return convertAs(e.err, t, func(d *driver.RejectError) *RejectError { return (*RejectError)(d) })
	}
	return false
}

func convertAs[From error, To any](err error, target *To, convert func(From) To) bool {
	from, ok := errors.AsType[From](err)
	if ok {
		*target = convert(from)
	}
	return ok
}

// invalid marks err, which may be nil, as matching ErrInvalid.
func invalid(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrInvalid, err)
}
