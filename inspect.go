package verbena

import (
	"iter"

	"github.com/verbena-rdma/verbena/internal/dca"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/settings"
)

// Counters are the totals of a QP or a device since it was made.
type Counters struct {
	BytesSent       uint64 `json:"bytes_sent"`
	BytesReceived   uint64 `json:"bytes_received"`
	OneCopyBytes    uint64 `json:"one_copy_bytes"` // the part of both that moved without packets
	PacketsSent     uint64 `json:"packets_sent"`
	PacketsReceived uint64 `json:"packets_received"`
	Requests        uint64 `json:"requests"`
	Doorbells       uint64 `json:"doorbells"` // calls of Post; fewer than Requests if they are batched
	Resends         uint64 `json:"resends"`   // packets sent again
	Timeouts        uint64 `json:"timeouts"`
	CNPsSent        uint64 `json:"cnps_sent"` // congestion notifications
	CNPsReceived    uint64 `json:"cnps_received"`
	NAKsSent        NAKs   `json:"naks_sent"`
	NAKsReceived    NAKs   `json:"naks_received"`
	Drops           Drops  `json:"drops"`
}

// NAKs counts negative acknowledgements by cause.
type NAKs struct {
	Sequence       uint64 `json:"sequence"`  // a packet was missing
	NotReady       uint64 `json:"not_ready"` // no receive was posted
	InvalidRequest uint64 `json:"invalid_request"`
	Access         uint64 `json:"access"`
	Operation      uint64 `json:"operation"`
}

// Drops counts discarded packets by cause.
type Drops struct {
	Malformed  uint64 `json:"malformed"`
	BadICRC    uint64 `json:"bad_icrc"`
	UnknownQP  uint64 `json:"unknown_qp"`
	WrongPeer  uint64 `json:"wrong_peer"`
	WrongState uint64 `json:"wrong_state"`
	WrongQKey  uint64 `json:"wrong_qkey"`
	NoReceive  uint64 `json:"no_receive"`
	OutOfOrder uint64 `json:"out_of_order"`
	Duplicate  uint64 `json:"duplicate"`
	Refused    uint64 `json:"refused"`  // unreliable packets that broke a key or a length
	Injected   uint64 `json:"injected"` // by Faults
}

// Counters returns the totals of the software adapter. A real one gives an [UnsupportedError].
func (d *Device) Counters() (Counters, error) { return d.countersOf(d.drv) }

// Counters returns the totals of a QP of the software adapter.
func (qp *QP) Counters() (Counters, error) { return qp.pd.dev.countersOf(qp.drv) }

func (d *Device) countersOf(object any) (Counters, error) {
	counted, ok := object.(driver.Counted)
	if !ok {
		return Counters{}, wrap("counters", d.unsupported("counters"))
	}
	return publicCounters(counted.Counters()), nil
}

// Link returns how a QP of the software adapter reaches its peer: LinkSHM,
// LinkUDP or LinkSelf. It is empty if the QP is not connected, and on a real adapter.
func (qp *QP) Link() Link {
	if linked, ok := qp.drv.(driver.Linked); ok {
		return Link(linked.Link())
	}
	return ""
}

// SetFaults replaces the faults of a device that was opened with Options.Faults or VERBENA_FAULTS.
func (d *Device) SetFaults(f Faults) error {
	faulty, ok := d.drv.(interface{ SetFaults(settings.Faults) error })
	if !ok {
		return wrap("set faults", d.unsupported("fault injection"))
	}
	return wrap("set faults", faulty.SetFaults(settings.Faults(f)))
}

// PoolStats describe a device's pool of queue memory. Sizes are in bytes.
type PoolStats struct {
	Total, Free, Locked, Active int // Total is the sum of the others
	Peak                        int // the highest Total so far
	Chunks                      int

	Attaches, Detaches uint64 // queues that took pages, and that gave them back
	Grows, Shrinks     uint64 // chunks taken from the system, and given back
	Refusals           uint64 // posts that failed with ErrPoolFull
}

// A PoolPage describes 4 KiB of the pool.
type PoolPage struct {
	Chunk, Index int // the chunk's place in the pool, and the page's in the chunk
	State        PageState
	Head         bool // it begins a contiguous run

	// The owner, unless the page is free.
	QPN     uint32
	Receive bool  // the QP's receive queue, not its send queue
	Tag     uint8 // that queue's count of earlier attaches, modulo 128
}

// A PageState says what a [PoolPage] is doing.
type PageState uint8

// The states of a page.
const (
	PageFree   PageState = iota
	PageLocked           // reserved by an attach in progress
	PageActive           // part of a queue
)

func (s PageState) String() string { return dca.State(s).String() }

type pooled interface {
	PoolStats() dca.Stats
	WalkPool(func(dca.PageInfo) bool)
}

// PoolStats describes the pool of queue memory. It is empty on a device without Features.PooledQueues.
func (d *Device) PoolStats() PoolStats {
	pool, ok := d.drv.(pooled)
	if !ok {
		return PoolStats{}
	}
	s := pool.PoolStats()
	return PoolStats{
		Total: s.Total, Free: s.Free, Locked: s.Locked, Active: s.Active, Peak: s.Peak, Chunks: s.Chunks,
		Attaches: s.Attaches, Detaches: s.Detaches, Grows: s.Grows, Shrinks: s.Shrinks, Refusals: s.Refusals,
	}
}

// PoolPages walks a snapshot of the pool's pages, in the order in which they are lent.
func (d *Device) PoolPages() iter.Seq[PoolPage] {
	return func(yield func(PoolPage) bool) {
		pool, ok := d.drv.(pooled)
		if !ok {
			return
		}
		pool.WalkPool(func(p dca.PageInfo) bool {
			return yield(PoolPage{
				Chunk: p.Chunk, Index: p.Index, State: PageState(p.State), Head: p.Head,
				QPN: p.ID.Owner().QPN(), Receive: p.ID.Owner().IsReceive(), Tag: p.ID.Tag(),
			})
		})
	}
}
