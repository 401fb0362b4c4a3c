package cm

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mad"
)

// disconnectWindow bounds the unanswered DREQs to one peer, so that closing a
// million connections neither floods it nor takes a million timers.
const disconnectWindow = 64

func (id *ID) disconnect() {
	p := id.route.peer
	id.enter(disconnectQueued)
	id.m.closing++
	p.queued = append(p.queued, id)
	p.sendDisconnects()
}

func (id *ID) dreq() mad.Message {
	msg := id.message(mad.DREQ)
	msg.QPN = id.remoteQPN
	return msg
}

func (p *peer) sendDisconnects() {
	for len(p.queued) > 0 && p.dreqs < disconnectWindow {
		id := p.queued[0]
		p.queued[0], p.queued = nil, p.queued[1:]
		if id.state == disconnectQueued {
			p.dreqs++
			id.ask(disconnectSent, id.dreq(), firstDisconnectRepeat)
		}
	}
}

// abandonDisconnects stops waiting for DREPs. The DREQs that had not had their
// turn go out once.
func (p *peer) abandonDisconnects() {
	queued := p.queued
	p.queued = nil
	for _, id := range queued {
		if id.state == disconnectQueued {
			id.send(id.dreq())
			id.disconnected()
		}
	}
	for id := range p.waiting {
		if id.state == disconnectSent {
			id.disconnected()
		}
	}
}

func (id *ID) disconnected() { id.fail(Event{Type: EventDisconnected, Err: driver.ErrDisconnected}) }

// gotDREQ ends the connection. The caller sends the DREP.
func (id *ID) gotDREQ() {
	if id.state == replySent {
		// The RTU was lost, and the QP may hold messages for the program.
		id.gotRTU()
	}
	id.disconnected()
}
