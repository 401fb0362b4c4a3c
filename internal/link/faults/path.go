package faults

import (
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
)

// A Corrupter is a path that can damage a packet after giving it its ICRC.
type Corrupter interface {
	// Corrupt flips a bit of the packet that Next last returned, when that is
	// committed. It reports false if it turns out to be unable to.
	Corrupt(bit int) bool
}

// Where a link has no ICRC, a corrupted packet is marked with a transport
// version that does not exist. A receiver with faults counts it as a bad ICRC,
// and any other refuses it as malformed.
const versionByte, badVersion = 1, 0x0f

func marked(pkt []byte) bool {
	return len(pkt) > versionByte && pkt[versionByte]&badVersion == badVersion
}

// retry is how soon a packet is offered again to a path that was full, and how
// soon a sleeping Handler hears of losses.
const retry = 200 * time.Microsecond

type path struct {
	f      *Fabric
	inner  link.Path
	info   link.Info
	listed bool // in f.holding, and guarded by f.mu

	mu    sync.Mutex
	state *state
	line  *Line
	// refused says that Next has returned nil, and that nobody has been told of
	// room since.
	refused bool

	// These last from Begin to End.
	bypass  bool // there is nothing to do to packets
	down    bool
	full    bool
	now     time.Duration
	pending *Packet
	lost    int64
}

func newPath(f *Fabric, inner link.Path) *path {
	p := &path{f: f, inner: inner, info: *inner.Info(), state: f.state.Load()}
	p.info.Lossy, p.info.Sharer, p.info.Direct = true, nil, false
	p.line = NewLine(p.state.Config, f.streams.Add(1))
	return p
}

func (p *path) Info() *link.Info { return &p.info }

func (p *path) Begin() {
	p.mu.Lock()
	p.inner.Begin()
	if s := p.f.state.Load(); s != p.state {
		p.state = s
		p.line.Set(p.f.now(), s.Config)
	}
	p.down, p.full = p.f.down(), false
	if p.bypass = !p.down && p.state.harmless() && p.line.Peek() == nil; !p.bypass {
		p.now = p.f.now()
	}
}

func (p *path) Next(n int, datagram bool) []byte {
	if p.bypass {
		return p.inner.Next(n, datagram)
	}
	if p.commit(); p.full {
		p.refused = true
		return nil
	}
	p.pending = NewPacket(n, datagram)
	return p.pending.Data[:n:n]
}

func (p *path) Cancel() {
	if p.bypass {
		p.inner.Cancel()
	} else if p.pending != nil {
		p.pending.Free()
		p.pending = nil
	}
}

func (p *path) End() {
	if !p.bypass {
		p.commit()
	}
	p.inner.End()
	due, lost, room := p.line.Due(), p.lost, p.refused && !p.full
	if p.full {
		due = After(p.now, retry)
	}
	if lost > 0 {
		due = min(due, After(p.now, retry))
	}
	p.lost, p.refused = 0, p.refused && p.full
	p.mu.Unlock()

	if due != Never {
		p.f.lost.Add(lost)
		p.f.schedule(p, due)
	}
	if room {
		p.f.Wake()
	}
}

// commit puts the pending packet on the line, and passes on all that are due.
func (p *path) commit() {
	if p.pending != nil {
		if p.down {
			p.pending.Free()
		}
		if p.down || !p.line.Put(p.now, p.pending) {
			p.lost++
		}
		p.pending = nil
	}
	for p.line.Due() <= p.now {
		if p.down {
			p.lost++
		} else if p.full = !p.send(p.line.Peek()); p.full {
			return
		}
		p.line.Pop().Free()
	}
}

func (p *path) send(pkt *Packet) bool {
	room := p.inner.Next(len(pkt.Data), pkt.Datagram)
	if room == nil {
		return false
	}
	copy(room, pkt.Data)
	if pkt.Corrupt {
		if c, ok := p.inner.(Corrupter); !ok || !c.Corrupt(pkt.Bit) {
			room[versionByte] |= badVersion
		}
	}
	return true
}
