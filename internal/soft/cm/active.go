package cm

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mad"
)

const (
	defaultPKey   = 0xffff
	permissiveLID = 0xffff
	knockPause    = 10 * time.Millisecond
)

// Connect asks the resolved destination for a connection or, with type UD, for
// its datagram service. The outcome is an event.
func (id *ID) Connect(p Params) error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	req, err := id.request(p)
	if err == nil {
		id.findInBackground(req, false)
	}
	return err
}

// request takes the dialer's wishes, and returns its message as far as it is known.
func (id *ID) request(p Params) (req mad.Message, err error) {
	if err := id.expect(idle, "Connect"); err != nil {
		return req, err
	}
	r := id.route
	if r == nil || r.remote.IsMulticast() {
		return req, driver.Invalid("Connect needs a resolved unicast destination")
	}
	req = mad.Message{Kind: mad.REQ, ServiceID: id.service().ID(), PKey: defaultPKey}
	limit := driver.MaxConnectData
	if id.typ == driver.UD {
		req.Kind, limit = mad.SIDRREQ, driver.MaxResolveData
	}
	if err := checkData("a request", limit, p.Data); err != nil {
		return req, err
	}
	header := mad.IPHeader{From: netip.AddrPortFrom(r.local, id.port), To: r.remote}
	req.Data = append(header.Append(make([]byte, 0, mad.IPHeaderSize+len(p.Data))), p.Data...)

	id.state, id.psn, id.knocks = finding, newPSN(), p.Knocks
	id.readDepth, id.responderDepth, id.retryCount = p.ReadDepth, p.ResponderDepth, min(p.RetryCount, 7)
	id.take(&p)
	id.describe(&req, &p)
	req.RetryCount, req.Transport = id.retryCount, bit(id.typ == driver.UC)
	req.LocalTimeout, req.RemoteTimeout, req.MaxRetries = responseTimeout, responseTimeout, maxRetries
	req.Path = mad.Path{
		LocalLID: permissiveLID, RemoteLID: permissiveLID, LocalGID: r.local.As16(), RemoteGID: r.remote.As16(),
		HopLimit: hopLimit, AckTimeout: id.timeout,
	}
	return req, nil
}

func (id *ID) service() mad.Service {
	return mad.Service{Space: id.space, Addr: netip.AddrPortFrom(id.route.remote, id.remotePort)}
}

func (id *ID) findInBackground(req mad.Message, fresh bool) {
	m := id.m
	id.state = finding
	if m.closed {
		return
	}
	local, s := id.route.local, id.service()
	m.lookups.Go(func() {
		path, err := m.find(m.ctx, local, s, fresh)
		m.mu.Lock()
		if errors.Is(err, link.ErrNoListener) && id.knocks > 0 {
			id.knockAgain(req)
		} else if ev := id.found(path, err, req, fresh); ev.Err != nil {
			id.emit(ev)
			// A handler may close the device, which waits for this goroutine.
			go func() { m.mu.Lock(); m.unlockAndDeliver() }()
		}
		m.mu.Unlock()
	})
}

// knockAgain repeats, after a pause, a request that found no listener.
func (id *ID) knockAgain(req mad.Message) {
	id.knocks--
	id.state = finding
	time.AfterFunc(knockPause, func() {
		id.m.mu.Lock()
		defer id.m.mu.Unlock()
		if !id.closed {
			id.findInBackground(req, true)
		}
	})
}

// find asks the fabric for the way to a listener, for no longer than patience.
func (m *Manager) find(ctx context.Context, local netip.Addr, s mad.Service, fresh bool) (link.Path, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, patience, driver.ErrNoAnswer)
	defer cancel()
	path, err := m.fabric.Find(ctx, local, link.Service(s), fresh)
	if err != nil && errors.Is(context.Cause(ctx), driver.ErrNoAnswer) {
		err = driver.ErrNoAnswer
	}
	return path, err
}

// found sends the request along the path that find returned, or returns an
// event with an error.
func (id *ID) found(path link.Path, err error, req mad.Message, fresh bool) Event {
	if err == nil {
		err = id.expect(finding, "Connect")
	}
	if err == nil {
		err = id.register(path)
	}
	if err != nil {
		if id.state = ended; errors.Is(err, link.ErrNoListener) {
			return id.noListener()
		}
		return Event{Type: EventUnreachable, Err: err}
	}
	info := path.Info()
	id.mtu, id.remoteID = min(id.mtu, mad.MTUCode(info.MTU)), 0
	id.transaction = uint64(rand.Uint32())<<32 | uint64(id.localID)
	req.Transaction, req.LocalID, req.MTU = id.transaction, id.localID, id.mtu
	interval := firstRepeat
	if id.typ == driver.UD {
		interval = firstSIDRRepeat
	}
	id.ask(requestSent, req, interval)
	id.wait.fresh = fresh
	return Event{}
}

// findAgain starts over under a new communication ID, which late answers to the
// old one do not match.
func (id *ID) findAgain() {
	req := id.wait.msg
	id.end()
	id.findInBackground(req, true)
}

// notThere handles a peer that has no such listener. It may have had one when
// the fabric cached its path.
func (id *ID) notThere() {
	switch x := id.wait; {
	case !x.fresh:
		id.findAgain()
	case id.knocks > 0:
		id.end()
		id.knockAgain(x.msg)
	default:
		id.fail(id.noListener())
	}
}

func (id *ID) noListener() Event {
	if id.typ == driver.UD {
		return Event{Type: EventUnreachable, Reason: mad.StatusUnsupported, Err: driver.ErrNoListener}
	}
	return Event{Type: EventRejected, Reason: mad.RejectInvalidServiceID, Err: driver.ErrNoListener}
}

// lowerMTU tries again with the MTU that the peer suggests, or else the next smaller.
func (id *ID) lowerMTU(suggested uint8) {
	if id.mtu--; suggested != 0 {
		id.mtu = min(id.mtu, suggested)
	}
	id.findAgain()
}

func (id *ID) gotREP(msg *mad.Message) {
	switch {
	case id.passive:
	case id.state == requestSent:
		id.remoteID, id.remoteQPN, id.remotePSN, id.rnrRetry = msg.LocalID, msg.QPN, msg.PSN, msg.RNRRetry
		id.settleDepths(msg.ResponderDepth, msg.ReadDepth)
		id.awaitDecision(replyReceived)
		id.emit(Event{Type: EventResponse, Peer: peerParams(msg, msg.Data)})
	case id.state == replyReceived:
		id.askForTime(mad.AboutREP)
	case id.state == established:
		id.send(id.message(mad.RTU))
	}
}

// Establish completes the connection after EventResponse. It has no event.
func (id *ID) Establish() error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	if err := id.expect(replyReceived, "Establish"); err != nil {
		return err
	}
	id.enter(established)
	id.send(id.message(mad.RTU))
	return nil
}

// complete acts on EventResponse for a QP that the manager drives, and returns
// the event that the program gets in its place.
func (id *ID) complete(qp driver.QP, ev Event) Event {
	if err := id.ready(qp); err != nil {
		_ = id.Reject(nil) // fails only if the peer has given up too
		return Event{Type: EventConnectError, Err: err}
	}
	_ = id.Establish() // if the peer has left, that event comes next
	ev.Type = EventEstablished
	return ev
}

func (id *ID) gotSIDRReply(msg *mad.Message) {
	switch msg.Reason {
	case mad.StatusOK:
		id.end()
		id.emit(Event{Type: EventEstablished, Peer: peerParams(msg, msg.Data), Address: id.route.address()})
	case mad.StatusUnsupported:
		id.notThere()
	default:
		id.fail(refusal(EventUnreachable, msg))
	}
}
