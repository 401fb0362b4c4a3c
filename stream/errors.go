package stream

import (
	"errors"
	"net"
	"strings"
)

// network names streams in errors.
const network = "rdma"

// opError is the error of a call. Either address may be nil.
func opError(op string, source, addr net.Addr, err error) error {
	if cause := errors.Unwrap(err); cause != nil && strings.HasPrefix(err.Error(), "verbena: ") {
		err = bare{err, cause.Error()}
	}
	return &net.OpError{Op: op, Net: network, Source: source, Addr: addr, Err: err}
}

// A bare error is one of package verbena's without the call and the address,
// which the net.OpError around it says.
type bare struct {
	err  error
	text string
}

func (e bare) Error() string { return e.text }
func (e bare) Unwrap() error { return e.err }

func (e bare) Timeout() bool {
	t, ok := e.err.(interface{ Timeout() bool })
	return ok && t.Timeout()
}

// A typedAddr is an address as Dial or Listen got it, which may hold a name.
type typedAddr string

func (typedAddr) Network() string  { return network }
func (a typedAddr) String() string { return strings.TrimSpace(string(a)) }
