package soft

import (
	"net/netip"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// groups are the multicast groups that the device's QPs are attached to.
type groups struct {
	// changing orders attaches and detaches, which call the fabric; deliveries
	// read members without it.
	changing sync.Mutex
	leaves   map[netip.Addr]func()
	members  sync.Map // netip.Addr -> []*QP, never changed in place
}

func (g *groups) get(group netip.Addr) []*QP {
	v, _ := g.members.Load(group)
	members, _ := v.([]*QP)
	return members
}

func (g *groups) deliver(from *link.Source, h *roce.Header, payload []byte) bool {
	members := g.get(from.Local)
	for _, q := range members {
		run := delivery{qp: q}
		q.mu.Lock()
		if !q.noEcho || !q.sentItself(from, h) {
			run.take(from, h, payload)
		}
		run.end()
	}
	return len(members) > 0
}

// SkipOwnMulticast keeps the QP from receiving what it sends to its own groups.
func (q *QP) SkipOwnMulticast() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.noEcho = true
}

func (q *QP) sentItself(from *link.Source, h *roce.Header) bool {
	return h.SrcQP == q.num && slices.ContainsFunc(*q.dev.addrs.Load(), func(a link.Addr) bool { return a.IP == from.Remote })
}

// countGroups changes the number of groups that an open QP is in.
func (q *QP) countGroups(n int) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return driver.ErrClosed
	}
	q.groups += uint16(n)
	return nil
}

// Attach implements driver.QP.
func (q *QP) Attach(gid driver.GID, _ uint16) error {
	d, group := q.dev, gid.Addr()
	switch {
	case q.typ != driver.UD:
		return driver.Invalid("only a UD QP can attach to a multicast group")
	case !group.IsMulticast():
		return driver.Invalid("%v is not a multicast address", group)
	}
	g := &d.groups
	g.changing.Lock()
	defer g.changing.Unlock()
	members := g.get(group)
	if slices.Contains(members, q) {
		return nil
	}
	if err := driver.CheckLimit("Limits.MulticastQPs", limits.MulticastQPs, len(members)+1); err != nil {
		return err
	}
	if err := q.countGroups(1); err != nil {
		return err
	}
	if len(members) == 0 {
		if err := g.join(d, group); err != nil {
			_ = q.countGroups(-1)
			return err
		}
	}
	g.members.Store(group, append(slices.Clip(members), q))
	return nil
}

func (g *groups) join(d *Device, group netip.Addr) error {
	if err := driver.CheckLimit("Limits.MulticastGroups", limits.MulticastGroups, len(g.leaves)+1); err != nil {
		return err
	}
	// The first address of the group's family, or failing that the first.
	var local netip.Addr
	for _, a := range d.fabric.Addrs() {
		if a.IP.IsValid() && (!local.IsValid() || local.Is4() != group.Is4() && a.IP.Is4() == group.Is4()) {
			local = a.IP
		}
	}
	leave, err := d.fabric.Join(local, group)
	if err != nil {
		return err
	}
	if g.leaves == nil {
		g.leaves = map[netip.Addr]func(){}
	}
	g.leaves[group] = leave
	return nil
}

// Detach implements driver.QP.
func (q *QP) Detach(gid driver.GID, _ uint16) error {
	g := &q.dev.groups
	g.changing.Lock()
	defer g.changing.Unlock()
	if !g.remove(q, gid.Addr()) {
		return driver.Invalid("the QP is not attached to %v", gid.Addr())
	}
	return q.countGroups(-1)
}

func (g *groups) remove(q *QP, group netip.Addr) bool {
	members := g.get(group)
	i := slices.Index(members, q)
	switch {
	case i < 0:
		return false
	case len(members) > 1:
		g.members.Store(group, slices.Concat(members[:i], members[i+1:]))
	default:
		g.members.Delete(group)
		g.leaves[group]()
		delete(g.leaves, group)
	}
	return true
}

func (g *groups) leaveAll(q *QP) {
	g.changing.Lock()
	defer g.changing.Unlock()
	for group := range g.leaves {
		g.remove(q, group)
	}
}
