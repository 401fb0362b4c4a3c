package memmap

import (
	"context"
	"sync"

	"github.com/verbena-rdma/verbena"
)

// A Domain is an owner of memory. A transport asks it how to reach a [Buffer],
// which may be another process's, a device's, or behind a transforming key.
type Domain struct {
	name  string
	ops   Ops
	pd    *verbena.PD
	users int
}

// A Buffer is data that a transport is to move. Without a Domain it is just
// Bytes. With one, the owner says what the other fields mean.
type Buffer struct {
	Domain  *Domain
	Context any
	// Bytes is the memory, if the program can address it. If not, Len is its size.
	Bytes  []byte
	Len    int
	Offset uint64
}

// Ops are what a domain can do with its buffers. To ask for one that is nil is
// an error that matches [verbena.ErrUnsupported], except that Invalidate then does nothing.
type Ops struct {
	// Translate returns one span through which qp reaches b without a copy.
	// The domain to is that of qp's PD.
	Translate func(b Buffer, to *Domain, qp *verbena.QP) (verbena.Span, error)
	// Transfer lends such a span for as long as use runs, and returns use's error.
	Transfer func(b Buffer, to *Domain, qp *verbena.QP, use func(Loan) error) error
	// Pull copies b into dst, and Push copies src into b. The lengths are equal.
	Pull func(ctx context.Context, b Buffer, dst []byte) error
	Push func(ctx context.Context, b Buffer, src []byte) error
	// Zero clears b.
	Zero func(ctx context.Context, b Buffer) error
	// Invalidate hears that earlier translations of b are no longer in use.
	Invalidate func(b Buffer)
}

// A Loan is a span that a domain lends to a transport.
type Loan struct {
	// Setup must be posted on the QP before any use of Span, and may go in the same batch.
	Setup []verbena.Request
	Span  verbena.Span
}

// NewDomain returns a domain that has the given operations. It needs no closing.
func NewDomain(name string, ops Ops) *Domain { return &Domain{name: name, ops: ops} }

// Name returns the domain's name, which for that of a PD is "rdma".
func (d *Domain) Name() string { return d.name }

// PD returns the PD of a domain from [GetDomain], and otherwise nil.
func (d *Domain) PD() *verbena.PD { return d.pd }

var pdDomains = struct {
	sync.Mutex
	of map[*verbena.PD]*Domain
}{of: map[*verbena.PD]*Domain{}}

// GetDomain returns the one domain of pd: the identity under which its transports
// ask owners for translations. Give it back with [PutDomain]. A [Map] does both itself.
func GetDomain(pd *verbena.PD) *Domain {
	pdDomains.Lock()
	defer pdDomains.Unlock()
	d := pdDomains.of[pd]
	if d == nil {
		d = &Domain{name: "rdma", pd: pd}
		pdDomains.of[pd] = d
	}
	d.users++
	return d
}

// PutDomain undoes one [GetDomain]; the last one ends the domain. It accepts nil.
func PutDomain(d *Domain) error {
	if d == nil {
		return nil
	}
	pdDomains.Lock()
	defer pdDomains.Unlock()
	if pdDomains.of[d.pd] != d {
		return ErrUnknownDomain
	}
	if d.users--; d.users == 0 {
		delete(pdDomains.of, d.pd)
	}
	return nil
}

func (m *Map) checkQP(qp *verbena.QP) error {
	switch {
	case m.table.Load() == nil:
		return errMapClosed
	case qp == nil || qp.PD() != m.shared.pd:
		return invalid("the QP is not of the map's PD")
	}
	return nil
}

// Resolve returns the span through which qp reaches b: from b's domain, or from the map if it has none.
func (m *Map) Resolve(b Buffer, qp *verbena.QP) (verbena.Span, error) {
	switch err := m.checkQP(qp); {
	case err != nil:
		return verbena.Span{}, err
	case b.Domain == nil:
		return m.Translate(b.Bytes)
	case b.Domain.ops.Translate == nil:
		return verbena.Span{}, unsupported(b.Domain, "translate")
	}
	span, err := b.Domain.ops.Translate(b, m.shared.domain, qp)
	if err == nil && span.Len() != b.size() {
		return verbena.Span{}, invalid("domain %q translated %d bytes of %d: a translation must be one piece", b.Domain.name, span.Len(), b.size())
	}
	return span, err
}

// Transfer borrows a span of b from its domain, or from the map if it has none,
// for as long as use runs. use moves the data on qp, and returns only once its
// requests have completed and no peer needs the span.
func (m *Map) Transfer(b Buffer, qp *verbena.QP, use func(Loan) error) error {
	switch err := m.checkQP(qp); {
	case err != nil:
		return err
	case b.Domain == nil:
		span, err := m.Translate(b.Bytes)
		if err != nil {
			return err
		}
		return use(Loan{Span: span})
	case b.Domain.ops.Transfer == nil:
		return unsupported(b.Domain, "transfer")
	}
	return b.Domain.ops.Transfer(b, m.shared.domain, qp, use)
}

func (b Buffer) size() int {
	if b.Bytes != nil || b.Domain == nil {
		return len(b.Bytes)
	}
	return b.Len
}

// Pull copies b into dst, which must have its size.
func (b Buffer) Pull(ctx context.Context, dst []byte) error {
	switch {
	case len(dst) != b.size():
		return invalid("cannot pull %d bytes into %d", b.size(), len(dst))
	case b.Domain == nil:
		copy(dst, b.Bytes)
		return nil
	case b.Domain.ops.Pull == nil:
		return unsupported(b.Domain, "pull")
	}
	return b.Domain.ops.Pull(ctx, b, dst)
}

// Push copies src, which must have b's size, into b.
func (b Buffer) Push(ctx context.Context, src []byte) error {
	switch {
	case len(src) != b.size():
		return invalid("cannot push %d bytes into %d", len(src), b.size())
	case b.Domain == nil:
		copy(b.Bytes, src)
		return nil
	case b.Domain.ops.Push == nil:
		return unsupported(b.Domain, "push")
	}
	return b.Domain.ops.Push(ctx, b, src)
}

// Zero clears b.
func (b Buffer) Zero(ctx context.Context) error {
	switch {
	case b.Domain == nil:
		clear(b.Bytes)
		return nil
	case b.Domain.ops.Zero == nil:
		return unsupported(b.Domain, "zero")
	}
	return b.Domain.ops.Zero(ctx, b)
}

// Invalidate tells b's domain that the spans from [Map.Resolve] are no longer in use.
func (b Buffer) Invalidate() {
	if b.Domain != nil && b.Domain.ops.Invalidate != nil {
		b.Domain.ops.Invalidate(b)
	}
}
