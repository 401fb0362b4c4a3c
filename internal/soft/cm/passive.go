package cm

import (
	"bytes"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mad"
)

// ackDelay is the longest that our responder holds back an ACK, as a timeout code.
const ackDelay = 15

// gotRequest handles a REQ or SIDR request. The peer is nil if it has no IDs.
func (m *Manager) gotRequest(from *link.Source, p *peer, msg *mad.Message) {
	if m.isRepeat(from, p, msg) {
		return
	}
	refuse := func(reason uint16, why string) { m.reject(from, msg, why, mad.Message{Reason: reason}) }
	s, dialer, data, err := msg.Request()
	// Where the packet really arrived decides, not where it says that it went.
	l := m.listenerAt(s.Space, plain(from.Local), s.Addr.Port())
	typ := driver.UD
	if msg.Kind == mad.REQ {
		typ = driver.RC + driver.QPType(msg.Transport)
	}
	switch {
	case err != nil || l == nil:
		refuse(mad.RejectInvalidServiceID, "nothing listens there")
		return
	case msg.Transport > mad.TransportUC || l.typ != 0 && l.typ != typ:
		refuse(mad.RejectInvalidTransport, "wrong type of QP")
		return
	case l.binding.waiting >= l.binding.backlog:
		refuse(mad.RejectNoResources, "the backlog is full")
		return
	}
	path := m.pathBack(from, msg)
	if path == nil {
		return
	}
	r := m.newRoute(from.Local, from.Remote)
	mtu := mad.MTUCode(path.Info().MTU)
	if from.Peer == 0 {
		mtu = min(mtu, r.mtu)
	}
	if typ != driver.UD && (msg.MTU == 0 || msg.MTU > mtu) {
		m.reject(from, msg, "the MTU does not fit", mad.Message{Reason: mad.RejectInvalidMTU, InfoLen: 1, Info: uint64(mtu) << 60})
		return
	}

	id := &ID{
		m: m, handler: l.handler, route: r, passive: true, typ: typ,
		space: s.Space, port: s.Addr.Port(), remotePort: dialer.Port(),
		transaction: msg.Transaction, remoteID: msg.LocalID, remoteQPN: msg.QPN, remotePSN: msg.PSN, psn: newPSN(),
		mtu: msg.MTU, readDepth: msg.ResponderDepth, responderDepth: msg.ReadDepth,
		timeout: msg.Path.AckTimeout, retryCount: msg.RetryCount, rnrRetry: msg.RNRRetry,
	}
	if err := id.register(path); err != nil {
		refuse(mad.RejectNoResources, err.Error())
		return
	}
	id.slot = l.binding
	id.slot.waiting++
	id.awaitDecision(requestReceived)
	id.emit(Event{Type: EventRequest, Listener: l, Peer: peerParams(msg, data)})
}

// isRepeat answers a request that has been seen before.
func (m *Manager) isRepeat(from *link.Source, p *peer, msg *mad.Message) bool {
	if answer, ok := m.recent.answers[requestKey{keyOf(from.Peer, from.Remote), msg.Transaction, msg.LocalID}]; ok {
		if answer != nil {
			m.answer(from, msg, *answer)
		} else if msg.Kind == mad.REQ {
			m.reject(from, msg, "the request has ended", mad.Message{Reason: mad.RejectStale})
		}
		return true
	}
	if p == nil || p.requests[msg.LocalID] == nil {
		return false
	}
	switch id := p.requests[msg.LocalID]; {
	case id.transaction != msg.Transaction || id.remoteQPN != msg.QPN:
		id.peerLost() // whoever had this communication ID before is gone
		return false
	case id.state == requestReceived:
		id.askForTime(mad.AboutREQ)
	case id.state == replySent:
		id.send(id.wait.msg)
	}
	return true
}

func (m *Manager) listenerAt(space uint16, addr netip.Addr, port uint16) *ID {
	wild, other := netip.IPv4Unspecified(), netip.IPv6Unspecified()
	if addr.Is6() {
		wild, other = other, wild
	}
	for _, a := range [...]netip.Addr{addr, wild, other} {
		if l := m.bound[link.Service{Space: space, Addr: netip.AddrPortFrom(a, port)}]; l != nil && l.state == listening && !m.closed {
			return l
		}
	}
	return nil
}

// Taken says that the program has seen this request, which frees its place in
// the backlog. So do Accept, Reject and Close.
func (id *ID) Taken() {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	id.leaveBacklog()
}

func (id *ID) leaveBacklog() {
	if id.slot != nil {
		id.slot.waiting--
		id.slot = nil
	}
}

// Accept answers a request. A connection's outcome is an event; a SIDR reply
// has none. The QP is made ready first if the manager drives it.
// After an error the request can still be rejected.
func (id *ID) Accept(p Params) error {
	if err := id.agree(&p); err != nil {
		return err
	}
	if p.QP != nil && id.typ != driver.UD {
		if err := id.ready(p.QP); err != nil {
			return err
		}
	}
	return id.reply(&p)
}

// agree takes the listener's wishes, after which QPAttrs has its final answers.
func (id *ID) agree(p *Params) error {
	limit := driver.MaxAcceptData
	if id.typ == driver.UD {
		limit = driver.MaxServiceData
	}
	if err := checkData("a reply", limit, p.Data); err != nil {
		return err
	}
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if err := id.expect(requestReceived, "Accept"); err != nil {
		return err
	}
	id.leaveBacklog()
	id.settleDepths(p.ReadDepth, p.ResponderDepth)
	id.take(p)
	return nil
}

func (id *ID) reply(p *Params) error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if err := id.expect(requestReceived, "Accept"); err != nil {
		return err
	}
	rep := id.message(mad.REP)
	rep.Data, rep.AckDelay = bytes.Clone(p.Data), ackDelay
	id.describe(&rep, p)
	if id.typ == driver.UD {
		rep.QKey = p.QKey
		id.lastWord(rep)
		return nil
	}
	id.ask(replySent, rep, firstRepeat)
	id.m.accepting[id.qpn] = id
	return nil
}

func (id *ID) gotRTU() {
	id.enter(established)
	id.emit(Event{Type: EventEstablished})
}

// Reject refuses a request, or the reply that EventResponse brought.
func (id *ID) Reject(data []byte) error {
	limit := driver.MaxRejectData
	if id.typ == driver.UD {
		limit = driver.MaxServiceData
	}
	if err := checkData("a rejection", limit, data); err != nil {
		return err
	}
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if err := id.expect(requestReceived, "Reject"); err != nil && id.state != replyReceived {
		return err
	}
	id.leaveBacklog()
	id.refuse(mad.RejectConsumer, data)
	return nil
}

func (id *ID) refuse(reason uint16, data []byte) {
	rej := id.message(mad.REJ)
	rej.Reason, rej.Data = reason, bytes.Clone(data)
	if id.typ == driver.UD {
		rej.Reason = sidrStatus(reason)
	} else if !id.passive {
		rej.About = mad.AboutREP
	}
	id.lastWord(rej)
}

// lastWord ends the ID with a message that is not acknowledged, and is therefore
// kept for a dialer that asks again.
func (id *ID) lastWord(msg mad.Message) {
	if id.typ == driver.UD {
		msg.Kind = mad.SIDRREP
		msg.ServiceID = mad.Service{Space: id.space, Addr: netip.AddrPortFrom(id.route.local, id.port)}.ID()
	}
	id.send(msg)
	if id.passive {
		id.m.recent.add(id, &msg)
	}
	id.end()
}
