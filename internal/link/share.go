package link

import "github.com/verbena-rdma/verbena/internal/mem"

// A Sharer lets the process at the other end of a path use allocated memory
// directly, so that a write or a read is one copy and costs the owner nothing.
type Sharer interface {
	// Offer opens all of seg to the peer's QP qpn, whose Handler gets a Grant with
	// the given terms. It is best effort, and is called outside Begin and End.
	// From then on seg.Revoke reaches this peer, and closing seg makes it unmap.
	Offer(qpn uint32, terms Terms, seg *mem.Segment)
	// Revoke ends every grant made to this peer so far. It waits for copies in
	// progress, but only briefly for a peer that is stopped in one.
	Revoke()
}

// Terms are what a grant allows.
type Terms struct {
	Key uint32
	// Addr is the address of the segment's first byte under Key, and Len the
	// length of the region.
	Addr, Len           uint64
	Read, Write, Atomic bool
}

// A Grant is a peer's memory, mapped here.
type Grant struct {
	Terms
	Gate
}

// A Gate guards granted memory against revocation and unmapping.
type Gate interface {
	// Enter returns the region's memory, to be used until Leave. Once the grant
	// is revoked or the peer is gone it returns nil, and Leave is not called.
	Enter() []byte
	Leave()
}
