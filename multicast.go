package verbena

import (
	"context"
	"errors"
	"net/netip"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// udState is what only a UD QP has.
type udState struct {
	services family[*leaf] // its joins and announcements

	mu     sync.Mutex
	groups map[driver.GID]holders // nil once the QP is closing
}

// holders are the reasons why a QP is in a group. A device attaches it once for all of them.
type holders struct {
	joins    int
	attached bool
	lid      uint16 // as the device was told
}

// Join attaches a UD QP to a multicast group, and returns the destination that
// reaches its members. The QP needs the group's QKey, which is DefaultQKey on
// Ethernet. local picks the interface, and may be the zero address.
//
// A member receives its own datagrams too. Closing the destination leaves the
// group, unless another Join or [QP.Attach] keeps the QP in it.
func (qp *QP) Join(ctx context.Context, group, local netip.Addr) (*Destination, error) {
	d := new(Destination)
	return made(d, "join "+group.String(), qp.join(ctx, d, group.Unmap(), local.Unmap()))
}

func (qp *QP) join(ctx context.Context, d *Destination, group, local netip.Addr) error {
	if err := qp.checkGroup(group); err != nil {
		return err
	}
	pd := qp.pd
	var membership driver.Membership
	err := pd.whileOpen(ctx, func(ctx context.Context) (err error) {
		membership, err = pd.dev.drv.Join(ctx, local, group)
		return err
	})
	if err != nil {
		return err
	}
	g := membership.Group()
	gid, lid := g.Address.GID, g.Address.LID
	d.QPN, d.QKey, d.address = g.QPN, g.QKey, pd.dev.publicAddress(g.Address)
	err = d.leaf.open(&qp.ud.services, func() (destroy func() error, err error) {
		if d.ah, err = pd.drv.NewAH(g.Address); err != nil {
			return nil, err
		}
		if err := qp.hold(gid, lid, func(h *holders) { h.joins++ }); err != nil {
			return nil, errors.Join(err, d.ah.Close())
		}
		return func() error {
			return errors.Join(qp.hold(gid, lid, func(h *holders) { h.joins-- }), d.ah.Close(), membership.Close())
		}, nil
	})
	if err != nil {
		_ = membership.Close()
	}
	return err
}

// Attach makes a UD QP receive what is sent to a multicast group, whose LID
// matters only on InfiniBand. Attaching twice is the same as once.
//
// Unlike [QP.Join], it only does what ibv_attach_mcast does, and asks no subnet
// manager to route the group here. To send to the group, use
// [PD.NewDestination] with [MulticastQPN].
func (qp *QP) Attach(group netip.Addr, lid uint16) error {
	err := qp.checkGroup(group)
	if err == nil {
		err = qp.hold(driverGID(group), lid, func(h *holders) { h.attached = true })
	}
	return wrap("attach to "+group.String(), err)
}

// Detach undoes [QP.Attach], as closing the QP does.
func (qp *QP) Detach(group netip.Addr) error {
	err := qp.checkGroup(group)
	was := false
	if err == nil {
		err = qp.hold(driverGID(group), 0, func(h *holders) { was, h.attached = h.attached, false })
	}
	if err == nil && !was {
		err = driver.Invalid("the QP is not attached to it")
	}
	return wrap("detach from "+group.String(), err)
}

func (qp *QP) checkGroup(group netip.Addr) error {
	if qp.typ != UD {
		return driver.Invalid("only a UD QP can be in a multicast group")
	}
	if !group.IsMulticast() {
		return driver.Invalid("not a multicast address")
	}
	return nil
}

// hold changes a group's holders, and tells the device of the first and the last.
func (qp *QP) hold(gid driver.GID, lid uint16, change func(*holders)) error {
	ud := qp.ud
	ud.mu.Lock()
	defer ud.mu.Unlock()
	if ud.groups == nil {
		return ErrClosed
	}
	h, member := ud.groups[gid]
	change(&h)
	switch wanted := h.joins > 0 || h.attached; {
	case !wanted && !member:
		return nil
	case !wanted:
		delete(ud.groups, gid)
		return qp.drv.Detach(gid, h.lid)
	case !member:
		if err := qp.drv.Attach(gid, lid); err != nil {
			return err
		}
		h.lid = lid
	}
	ud.groups[gid] = h
	return nil
}

// close ends the QP's services and leaves its groups, since a device will not destroy a member.
func (ud *udState) close(qp driver.QP) error {
	err := ud.services.closeAll((*leaf).close)
	ud.mu.Lock()
	defer ud.mu.Unlock()
	for gid, h := range ud.groups {
		err = errors.Join(err, qp.Detach(gid, h.lid))
	}
	ud.groups = nil
	return err
}
