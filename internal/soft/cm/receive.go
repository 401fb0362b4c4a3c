package cm

import (
	"bytes"
	"errors"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mad"
	"github.com/verbena-rdma/verbena/internal/roce"
)

var (
	errNotManagement = errors.New("not a datagram with the management Q_Key")
	errNoWayBack     = errors.New("the communication ID does not lead back to the sender")
)

// Receive takes a packet to QP 1.
func (m *Manager) Receive(from *link.Source, h *roce.Header, payload []byte) {
	// The sender may still be able to write to payload.
	var own [mad.Size + 1]byte
	var msg mad.Message
	err := msg.Parse(own[:copy(own[:], payload)])
	if h.Opcode != roce.UD|roce.SendOnly || h.QKey != mad.QKey {
		err = errNotManagement
	}
	if err != nil {
		m.log(from, &msg, err)
		if m.cfg.Malformed != nil {
			m.cfg.Malformed()
		}
		return
	}

	m.mu.Lock()
	defer m.unlockAndDeliver()
	if m.out.stopped {
		return
	}
	p := m.peers[keyOf(from.Peer, from.Remote)]
	if p != nil {
		p.heard = time.Now()
	}
	if msg.Kind == mad.REQ || msg.Kind == mad.SIDRREQ {
		m.gotRequest(from, p, &msg)
		return
	}
	id := p.addressee(&msg)
	if id != nil {
		id.receive(&msg)
	}
	switch {
	case msg.Kind == mad.DREQ: // also for a connection that is gone: our DREP may have been lost
		m.answer(from, &msg, mad.Message{Kind: mad.DREP})
	case msg.Kind == mad.REP && id == nil:
		m.reject(from, &msg, "no such request", mad.Message{About: mad.AboutREP, Reason: mad.RejectInvalidCommID})
	case id == nil:
		m.log(from, &msg, "no such connection")
	}
}

// addressee returns the ID that a message from this peer is for, or nil.
func (p *peer) addressee(msg *mad.Message) *ID {
	if p == nil {
		return nil
	}
	id := p.conns[msg.RemoteID]
	if msg.Kind == mad.REJ && msg.RemoteID == 0 {
		id = p.requests[msg.LocalID] // the dialer gave up before it learnt our ID
	}
	switch {
	case id == nil, (id.typ == driver.UD) != (msg.Kind == mad.SIDRREP):
		return nil
	case id.state == requestSent: // the peer's ID is not settled
		return id
	case msg.LocalID != id.remoteID, msg.Kind == mad.DREQ && msg.QPN != id.qpn:
		return nil
	}
	return id
}

// receive ignores what does not fit the state: those are late copies.
func (id *ID) receive(msg *mad.Message) {
	switch s := id.state; msg.Kind {
	case mad.MRA:
		if s == requestSent {
			id.remoteID = msg.LocalID
		}
		if s == requestSent || s == replySent {
			id.wait.deadline = time.Now().Add(patience)
		}
	case mad.REJ:
		id.gotREJ(msg)
	case mad.REP:
		id.gotREP(msg)
	case mad.RTU:
		if s == replySent {
			id.gotRTU()
		}
	case mad.DREQ:
		if s != requestSent && s != requestReceived {
			id.gotDREQ()
		}
	case mad.DREP:
		if s == disconnectSent {
			id.disconnected()
		}
	case mad.SIDRREP:
		if s == requestSent {
			id.gotSIDRReply(msg)
		}
	}
}

func (id *ID) gotREJ(msg *mad.Message) {
	switch {
	case id.state >= established:
		id.disconnected()
	case id.state == requestSent && msg.Reason == mad.RejectInvalidServiceID:
		id.notThere()
	case id.state == requestSent && msg.Reason == mad.RejectInvalidMTU && id.mtu > 1:
		id.lowerMTU(uint8(msg.Info >> 60))
	default:
		id.fail(refusal(EventRejected, msg))
	}
}

// refusal returns the event for a REJ or a SIDR reply that says no.
func refusal(t EventType, msg *mad.Message) Event {
	ev := Event{Type: t, Reason: int(msg.Reason)}
	ev.Peer.Data = bytes.Clone(msg.Data)
	ev.Err = &driver.RejectError{Reason: ev.Reason, Data: ev.Peer.Data}
	return ev
}

// peerParams returns what a REQ, REP or SIDR message says about its sender.
func peerParams(msg *mad.Message, data []byte) Params {
	return Params{
		ConnParams: driver.ConnParams{
			Data:      bytes.Clone(data),
			ReadDepth: msg.ReadDepth, ResponderDepth: msg.ResponderDepth,
			RetryCount: msg.RetryCount, RNRRetry: msg.RNRRetry, Timeout: msg.Path.AckTimeout,
		},
		QPN: msg.QPN, QKey: msg.QKey, SRQ: msg.SRQ != 0, FlowControl: msg.FlowControl != 0,
	}
}

// pathBack returns the path to the sender of msg, or nil.
func (m *Manager) pathBack(from *link.Source, msg *mad.Message) link.Path {
	path, err := m.fabric.Route(from.Local, from.Remote, msg.LocalID&0xffffff)
	if err == nil && !path.Info().From(from) {
		err = errNoWayBack
	}
	if err != nil {
		m.log(from, msg, err)
		return nil
	}
	return path
}

// answer replies to msg without keeping any state.
func (m *Manager) answer(from *link.Source, msg *mad.Message, reply mad.Message) {
	if path := m.pathBack(from, msg); path != nil {
		reply.Transaction, reply.LocalID, reply.RemoteID = msg.Transaction, msg.RemoteID, msg.LocalID
		m.send(path, &reply)
	}
}

// reject answers with rej, or with what stands for it in SIDR.
func (m *Manager) reject(from *link.Source, msg *mad.Message, why string, rej mad.Message) {
	m.log(from, msg, why)
	rej.Kind = mad.REJ
	if msg.Kind == mad.SIDRREQ {
		rej = mad.Message{Kind: mad.SIDRREP, ServiceID: msg.ServiceID, Reason: sidrStatus(rej.Reason)}
	}
	m.answer(from, msg, rej)
}

func sidrStatus(reason uint16) uint16 {
	switch reason {
	case mad.RejectInvalidServiceID:
		return mad.StatusUnsupported
	case mad.RejectNoResources:
		return mad.StatusNoQP
	}
	return mad.StatusRejected
}

func (m *Manager) log(from *link.Source, msg *mad.Message, why any) {
	if m.cfg.Log != nil {
		m.cfg.Log.Info("connection manager refused a message", "kind", msg.Kind.String(), "from", from.Remote, "why", why)
	}
}
