package soft

import (
	"net/netip"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// managerQP is the QP of the connection manager.
const managerQP = 1

// A handler is the device as its fabric sees it.
type handler Device

// Deliver implements link.Handler. A run of packets to one QP shares one
// turn of its lock, and one acknowledgement.
func (hd *handler) Deliver(from *link.Source, packets [][]byte) {
	d := (*Device)(hd)
	var (
		h   roce.Header
		run delivery
	)
	d.progress.noteLink(from.Kind)
	for len(packets) > 0 {
		pkt := packets[0]
		if len(pkt) >= roce.BTHLen && (roce.Opcode(pkt[0]) == roce.SendOnly || roce.Opcode(pkt[0]) == roce.SendOnlyImm) {
			if run.turnTo(d, roce.DestQP(pkt)); run.qp != nil {
				if n := run.qp.receiveExpress(from, packets); n > 0 {
					packets = packets[n:]
					continue
				}
			}
		}
		packets = packets[1:]
		payload, err := h.Parse(pkt)
		if err != nil {
			d.totals.update(func(c *driver.Counters) { c.Drops.Malformed++ })
			d.refused("packet", err.Error(), "from", from.Remote)
			continue
		}
		// The header that counts is the parsed one: a peer can change a shared ring.
		if run.turnTo(d, h.DestQP); run.qp != nil {
			run.take(from, &h, payload)
		} else {
			d.deliverOther(from, h, payload)
		}
	}
	run.end()
}

// turnTo makes the run one for the QP with that number, if there is one.
func (run *delivery) turnTo(d *Device, qpn uint32) {
	if run.qp != nil {
		if run.qp.num == qpn {
			return
		}
		run.end()
	}
	if run.qp = d.qps.get(qpn); run.qp != nil {
		run.qp.mu.Lock()
	}
}

// deliverOther takes a packet that is for no QP of the table.
func (d *Device) deliverOther(from *link.Source, h roce.Header, payload []byte) {
	switch datagram := h.Opcode.Transport() == roce.UD; {
	case datagram && h.DestQP == managerQP:
		d.Receive(from, &h, payload)
	case datagram && h.DestQP == driver.MulticastQPN && d.groups.deliver(from, &h, payload):
	default:
		d.totals.update(func(c *driver.Counters) { c.Drops.UnknownQP++ })
		if d.log != nil {
			d.refused("packet", "no such QP", "qp", h.DestQP, "from", from.Remote)
		}
	}
}

// A delivery is a run of packets to one locked QP.
type delivery struct {
	qp                     *QP
	established, congested bool
}

var transports = [...]roce.Opcode{driver.RC: roce.RC, driver.UC: roce.UC, driver.UD: roce.UD}

func (run *delivery) take(from *link.Source, h *roce.Header, payload []byte) {
	q, traits := run.qp, h.Opcode.Traits()
	state := q.attrs.State
	transport := h.Opcode.Transport()
	if traits&(roce.IsCNP|roce.IsCredit) != 0 {
		transport = roce.RC
	}
	switch {
	case state < driver.StateRTR || state == driver.StateError:
		q.repeatFatalNAK(from, h, traits)
		q.drop(&q.counters().Drops.WrongState, "the QP is not ready to receive")
		return
	case transport != transports[q.typ]:
		q.drop(&q.counters().Drops.Malformed, "the packet is for another type of QP")
		return
	case q.typ == driver.UD:
		q.onDatagram(from, h, payload)
		return
	case !q.link.From(from):
		q.drop(&q.counters().Drops.WrongPeer, "the packet is not from the QP's peer")
		return
	}
	q.traffic.packetsReceived++
	if !q.answered {
		q.answered, q.kin = true, from.Kin || !onNetwork(from.Kind)
		// In any state, the first packet stands in for an RTU that was lost.
		run.established = q.typ == driver.RC
		if state == driver.StateRTR {
			q.dev.event(driver.EventEstablished, q.owner)
		}
	}
	switch {
	case traits&(roce.IsSend|roce.IsWrite|roce.IsRead|roce.IsAtomic) != 0:
		run.congested = run.congested || from.Congested
		q.onRequest(h, traits, payload)
	case traits&roce.IsCredit != 0:
		q.onCredit(h.PSN)
	case traits&roce.IsCNP != 0:
		q.counters().CNPsReceived++
		q.slowDown()
	default:
		if from.Congested && traits&roce.IsReadResponse != 0 {
			q.slowDown() // the requester's window paces responses
		}
		q.onResponse(h, traits, payload)
	}
}

// repeatFatalNAK answers a resend of the request that broke the QP, so that the
// peer learns the cause even if the first NAK was lost.
func (q *QP) repeatFatalNAK(from *link.Source, h *roce.Header, traits roce.Traits) {
	request := traits&(roce.IsSend|roce.IsWrite|roce.IsRead|roce.IsAtomic) != 0
	if q.fatalNAK != 0 && request && q.link.From(from) && (h.PSN == q.recvPSN || h.AckReq && q.link.Lossy) {
		q.needResponder().oweNAK(q.fatalNAK, h.PSN)
	}
}

func (q *QP) slowDown() {
	if s := q.sender; s != nil {
		s.window.cut(since(s.high, s.una))
	}
}

func (run *delivery) end() {
	q := run.qp
	if q == nil {
		return
	}
	if run.congested && q.typ == driver.RC && q.attrs.State != driver.StateError {
		q.notifyCongestion()
	}
	q.settle()
	q.mu.Unlock()
	if run.established {
		q.dev.Established(q.num)
	}
	*run = delivery{}
}

// Dropped implements link.Handler.
func (hd *handler) Dropped(cause link.Drop, n int) {
	d, reason := (*Device)(hd), ""
	d.totals.update(func(c *driver.Counters) {
		counter := &c.Drops.Malformed
		switch reason = "malformed"; cause {
		case link.BadICRC:
			counter, reason = &c.Drops.BadICRC, "bad ICRC"
		case link.NoOwner:
			counter, reason = &c.Drops.UnknownQP, "no process has the QP"
		case link.Injected:
			counter, reason = &c.Drops.Injected, injected
		}
		*counter += uint64(n)
	})
	if d.log != nil {
		d.refused("packet", reason, "count", n)
	}
}

// Granted implements link.Handler.
func (hd *handler) Granted(from *link.Source, qpn uint32, g *link.Grant) {
	if q := hd.qps.get(qpn); q != nil {
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.sender != nil && q.link != nil && q.link.Sharer != nil && q.link.From(from) {
			q.sender.grants.add(g)
		}
	}
}

// PeerLost implements link.Handler. Outstanding work fails by its own timers.
func (hd *handler) PeerLost(peer uint64) { hd.Manager.PeerLost(peer) }

// Unreachable implements link.Handler.
func (hd *handler) Unreachable(remote netip.Addr) { hd.Manager.Unreachable(remote) }

// AddrsChanged implements link.Handler.
func (hd *handler) AddrsChanged() {
	d := (*Device)(hd)
	addrs := d.fabric.Addrs()
	old := *d.addrs.Swap(&addrs)
	if !slices.EqualFunc(old, addrs, func(a, b link.Addr) bool { return a.IP == b.IP }) {
		d.event(driver.EventGIDChange, nil)
	}
	switch was, is := portOf(old).State, portOf(addrs).State; {
	case was == is:
	case is == driver.PortActive:
		d.event(driver.EventPortActive, nil)
	default:
		d.event(driver.EventPortDown, nil)
	}
}
