// Package stat lets a user see the counters of the software adapters in their
// running processes. Each open device listens on an abstract Unix socket, and
// gives whoever connects, if that is the same user, one JSON report.
package stat

import (
	"cmp"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/verbena-rdma/verbena/internal/dca"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// MaxQPs is the most QPs that a report lists.
const MaxQPs = 256

// A Report is one device at one moment.
type Report struct {
	PID     int    `json:"pid"`
	Program string `json:"program"`
	Device  string `json:"device"`
	// ID tells a device from the others, and stays the same while it is open.
	ID       string          `json:"id"`
	Addrs    []netip.Addr    `json:"addrs"`
	Counters driver.Counters `json:"counters"`
	Pool     Pool            `json:"pool"`
	// QPCount counts all QPs. QPs holds those that moved most bytes, most first.
	QPCount int  `json:"qp_count"`
	QPs     []QP `json:"qps"`
	// Error is set, beside only PID and ID, for a device that did not answer,
	// such as one in a stopped process.
	Error string `json:"error,omitempty"`
}

// Pool is the use of a device's pool of queue memory.
type Pool struct {
	TotalBytes  int    `json:"total_bytes"`
	ActiveBytes int    `json:"active_bytes"`
	FreeBytes   int    `json:"free_bytes"`
	PeakBytes   int    `json:"peak_bytes"`
	Attaches    uint64 `json:"attaches"`
	Detaches    uint64 `json:"detaches"`
	Refusals    uint64 `json:"refusals"`
}

// A QP is one queue pair of a report.
type QP struct {
	QPN      uint32          `json:"qpn"`
	State    string          `json:"state"`
	Link     string          `json:"link,omitempty"`
	Peer     netip.Addr      `json:"peer,omitzero"`
	PeerQPN  uint32          `json:"peer_qpn,omitempty"`
	Counters driver.Counters `json:"counters"`
}

// A Device is what Serve reports on.
type Device interface {
	driver.Counted
	Attrs() driver.DeviceAttrs
	GIDs(port int) ([]driver.GIDEntry, error)
	PoolStats() dca.Stats
	EachQP(func(driver.QP) bool)
}

func report(d Device) Report {
	p := d.PoolStats()
	r := Report{
		Device: d.Attrs().Name, Counters: d.Counters(), Addrs: []netip.Addr{},
		Pool: Pool{
			TotalBytes: p.Total, ActiveBytes: p.Active, FreeBytes: p.Free, PeakBytes: p.Peak,
			Attaches: p.Attaches, Detaches: p.Detaches, Refusals: p.Refusals,
		},
	}
	if path, err := os.Executable(); err == nil {
		r.Program = filepath.Base(path)
	}
	gids, _ := d.GIDs(1)
	for _, g := range gids {
		r.Addrs = append(r.Addrs, g.GID.Addr())
	}
	// The device may hold a lock during the walk, so the QPs are asked after it.
	var all []driver.QP
	d.EachQP(func(qp driver.QP) bool {
		all = append(all, qp)
		return true
	})
	r.QPCount, r.QPs = len(all), busiest(all)
	return r
}

func busiest(all []driver.QP) []QP {
	type ranked struct {
		qp    driver.QP
		bytes uint64
	}
	ranking := make([]ranked, len(all))
	for i, qp := range all {
		c := countersOf(qp)
		ranking[i] = ranked{qp, c.BytesSent + c.BytesReceived}
	}
	slices.SortStableFunc(ranking, func(a, b ranked) int { return cmp.Compare(b.bytes, a.bytes) })
	qps := []QP{}
	for _, r := range ranking[:min(len(ranking), MaxQPs)] {
		attrs, err := r.qp.Query()
		if err != nil {
			continue // closed since the walk
		}
		qp := QP{QPN: r.qp.Num(), State: attrs.State.String(), PeerQPN: attrs.DestQPN, Counters: countersOf(r.qp)}
		if attrs.Address.GID != (driver.GID{}) {
			qp.Peer = attrs.Address.GID.Addr()
		}
		if linked, ok := r.qp.(driver.Linked); ok {
			qp.Link = linked.Link()
		}
		qps = append(qps, qp)
	}
	return qps
}

func countersOf(qp driver.QP) driver.Counters {
	if counted, ok := qp.(driver.Counted); ok {
		return counted.Counters()
	}
	return driver.Counters{}
}
