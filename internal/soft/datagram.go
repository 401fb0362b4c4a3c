package soft

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mlx5"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// datagramPatience is how long an unreliable QP waits for a peer that has
// stopped reading, before it drops what it has for that peer.
const datagramPatience = 100 * time.Millisecond

// A datagramRoute is where a UD QP last sent.
type datagramRoute struct {
	av   mlx5.AV
	path link.Path
	// abandoned is a path that stayed full for too long.
	abandoned link.Path
}

// prepareRoute opens the way to a remote host when an address handle is made,
// so that its datagrams can arrive before any is sent.
func (d *Device) prepareRoute(local, remote netip.Addr) error {
	if remote.IsMulticast() || remote.IsLoopback() || d.hasAddr(remote) {
		return nil
	}
	if local.Is4() != remote.Is4() {
		return driver.Invalid("source GID %v and destination %v are of different families", local, remote)
	}
	if _, err := d.fabric.Route(local, remote, managerQP); err != nil {
		return fmt.Errorf("reaching %v: %w", remote, err)
	}
	return nil
}

// sendDatagram executes a WQE of a UD QP.
func (q *QP) sendDatagram(out *burst, w mlx5.WQE, t *mlx5.Transfer) outcome {
	d, s, av := q.dev, q.sender, mlx5.ParseAV(t.AV)
	addrs := *d.addrs.Load()
	if int(av.GIDIndex) >= len(addrs) {
		addrs = d.fabric.Addrs()
	}
	if t.Len > uint64(portOf(addrs).MTU) {
		return q.failInTurn(out, mlx5.LocalLength, "the datagram is longer than the port's MTU")
	}
	remote := driver.GID(av.GID).Addr()
	if remote.IsMulticast() {
		av.QPN = driver.MulticastQPN
	}
	// Finding a new route may need the path that the burst holds.
	if s.datagram.av != av || s.datagram.path == nil || !out.begun {
		out.end()
		path, err := d.fabric.Route(addrs[av.GIDIndex].IP, remote, av.QPN)
		if err != nil {
			return q.failInTurn(out, mlx5.LocalQPOperation, err.Error())
		}
		s.datagram.av, s.datagram.path, out.path, out.datagram = av, path, path, true
	}
	if t.Len > uint64(out.path.Info().MTU) {
		return q.failInTurn(out, mlx5.LocalLength, "the datagram is longer than the path's MTU")
	}

	h := roce.Header{
		Opcode: roce.UD | roce.SendOnly, DestQP: av.QPN, PSN: q.sendPSN,
		Solicited: w.Flags()&mlx5.Solicited != 0, QKey: av.QKey, SrcQP: q.num, Imm: w.Imm(),
	}
	if w.Opcode() == mlx5.OpSendImm {
		h.Opcode = roce.UD | roce.SendOnlyImm
	}
	if h.QKey&(1<<31) != 0 {
		h.QKey = q.attrs.QKey
	}
	switch payload, ok := out.packet(&h, int(t.Len)); {
	case ok:
		if f := q.gather(payload, t, 0, false); f != nil {
			out.cancel()
			return q.failInTurn(out, mlx5.LocalProtection, f.Reason)
		}
		q.traffic.bytesSent += t.Len
		if s.datagram.abandoned == out.path {
			s.datagram.abandoned = nil
		}
	case !q.abandons(out):
		return waiting
	}
	q.sendPSN = q.sendPSN.Add(1)
	q.sinceFault++
	q.complete(0, 0)
	return handled
}

// abandons reports whether an unreliable packet that found no room is to be
// lost, as it would be on a network.
func (q *QP) abandons(out *burst) bool {
	if out.budget <= 0 || q.sender.datagram.abandoned != out.path {
		return false
	}
	out.blocked = false
	q.drop(&q.counters().Drops.NoReceive, "the peer has stopped reading")
	return true
}

// checkUnreliable gives up on a peer that keeps a UC or UD QP waiting.
func (q *QP) checkUnreliable(now time.Duration) time.Duration {
	s := q.sender
	if !q.backlogged {
		return never
	}
	path := q.path
	if q.typ == driver.UD {
		path = s.datagram.path
	}
	if q.dev.backlog.stalledFor(path, now) >= datagramPatience {
		s.datagram.abandoned = path
	}
	return now + datagramPatience/4
}

// onDatagram takes a packet for a UD QP.
func (q *QP) onDatagram(from *link.Source, h *roce.Header, payload []byte) {
	if h.QKey != q.attrs.QKey {
		q.drop(&q.counters().Drops.WrongQKey, "wrong Q_Key")
		return
	}
	if len(payload) > maxMTU {
		q.drop(&q.counters().Drops.Malformed, "the datagram is longer than any MTU")
		return
	}
	q.traffic.packetsReceived++
	r := q.needResponder()
	if !q.claim(r) {
		q.refuseUnreliable(r, notReady)
		return
	}
	no := tooLong
	if r.offset = 0; mlx5.ListLen(r.receive.list) >= uint64(driver.GRHSize+len(payload)) {
		roce.PutGRH(&r.grh, from.Remote, from.Local, h.Size(len(payload)))
		if no = q.store(r, r.grh[:], len(payload) == 0); no.nak == 0 {
			no = q.store(r, payload, true)
		}
	}
	if no.nak != 0 {
		q.refuseUnreliable(r, no)
		return
	}
	q.traffic.bytesReceived += uint64(len(payload))
	c := q.received(r, mlx5.CQERecvSend, uint32(r.offset))
	c.GRH, c.SourceQPN, c.Solicited = true, h.SrcQP, h.Solicited
	if h.Opcode.Traits()&roce.HasImm != 0 {
		c.Opcode, c.Imm = mlx5.CQERecvSendImm, h.Imm
	}
	if q.dev.networkType.Load() {
		if c.ServiceLevel = 1; from.Remote.Is4() && from.Local.Is4() {
			c.ServiceLevel = 2
		}
	}
}
