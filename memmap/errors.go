package memmap

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena"
)

// Causes of a refused call, which has changed nothing. ErrOverlap also matches
// verbena.ErrBusy, and the others verbena.ErrInvalid.
var (
	ErrAlignment     error = &refusal{"a region must be whole pages of 4 KiB, below address 2^48", verbena.ErrInvalid}
	ErrOverlap       error = &refusal{"the memory overlaps a registered region", verbena.ErrBusy}
	ErrNotRegistered error = &refusal{"the memory is not registered", verbena.ErrInvalid}
	ErrPartial       error = &refusal{"the range cuts a registered region", verbena.ErrInvalid}
	ErrCrossesRegion error = &refusal{"the buffer runs past the end of its region", verbena.ErrInvalid}
	ErrHooksDiffer   error = &refusal{"it is already in use with other hooks", verbena.ErrInvalid}
	ErrUnknownDomain error = &refusal{"the domain is not one that GetDomain has lent", verbena.ErrInvalid}
)

var errMapClosed error = &refusal{"the map is closed", verbena.ErrClosed}

type refusal struct {
	text string
	kind error
}

func (e *refusal) Error() string { return "memmap: " + e.text }
func (e *refusal) Unwrap() error { return e.kind }

func invalid(format string, args ...any) error {
	return &refusal{fmt.Sprintf(format, args...), verbena.ErrInvalid}
}

func unsupported(d *Domain, op string) error {
	return &refusal{fmt.Sprintf("domain %q cannot %s", d.name, op), errors.ErrUnsupported}
}
