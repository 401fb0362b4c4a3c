package cm

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mad"
)

const (
	// patience is how long a peer may be silent. Each MRA starts it anew: a
	// request is still repeated meanwhile, so a peer that dies is noticed.
	patience = 10 * time.Second
	// decisionPatience is the same for a peer that waits for our program, and
	// repeats its message only as often as our MRA asked.
	decisionPatience = 30 * time.Second
	// Repeats begin after one of these and slow down to the longest.
	firstRepeat           = 100 * time.Millisecond
	firstDisconnectRepeat = 25 * time.Millisecond
	firstSIDRRepeat       = 400 * time.Millisecond // Linux takes a late copy for a new request
	longestRepeat         = 800 * time.Millisecond

	// What we ask of a peer that keeps the standard's timers.
	responseTimeout = 18 // 1.07 s
	serviceTimeout  = 21 // 8.6 s
	maxRetries      = 15
)

// An exchange is a wait for the peer, during which a message may be repeated.
type exchange struct {
	msg      mad.Message
	timer    *time.Timer
	interval time.Duration // 0: there is no message
	deadline time.Time
	fresh    bool // a request's path did not come from a cache
}

// await enters a state in which the peer must not be silent for longer than limit.
func (id *ID) await(s state, limit, firstTick time.Duration) *exchange {
	id.enter(s)
	x := &exchange{deadline: time.Now().Add(limit)}
	x.timer = time.AfterFunc(firstTick, func() { id.tick(x) })
	id.wait = x
	id.route.peer.waiting[id] = struct{}{}
	return x
}

// ask enters a state in which msg is repeated until it is answered.
func (id *ID) ask(s state, msg mad.Message, interval time.Duration) {
	x := id.await(s, patience, interval)
	x.msg, x.interval = msg, interval
	id.send(msg)
}

// awaitDecision enters a state in which the program has to answer.
func (id *ID) awaitDecision(s state) { id.await(s, decisionPatience, decisionPatience) }

// askForTime answers a repeated message that the program has yet to decide on.
func (id *ID) askForTime(about uint8) {
	id.wait.deadline = time.Now().Add(decisionPatience)
	if id.typ != driver.UD {
		mra := id.message(mad.MRA)
		mra.About, mra.ServiceTimeout = about, serviceTimeout
		id.send(mra)
	}
}

func (id *ID) tick(x *exchange) {
	id.m.mu.Lock()
	defer id.m.unlockAndDeliver()
	if id.wait != x {
		return
	}
	left := time.Until(x.deadline)
	switch {
	case left > 0 && x.interval == 0:
		x.timer.Reset(left)
	case left > 0:
		id.send(x.msg)
		x.interval = min(2*x.interval, longestRepeat)
		x.timer.Reset(min(x.interval, left))
	case id.state == disconnectSent && time.Since(id.route.peer.heard) >= patience:
		id.route.peer.abandonDisconnects()
	case id.state == disconnectSent:
		id.disconnected()
	default:
		id.withdraw()
		id.fail(Event{Type: EventUnreachable, Err: driver.ErrNoAnswer})
	}
}

// withdraw tells the peer, should it still listen, that we no longer wait.
func (id *ID) withdraw() {
	if id.typ != driver.UD {
		rej := id.message(mad.REJ)
		rej.About, rej.Reason, rej.InfoLen, rej.Info = mad.AboutOther, mad.RejectTimeout, 8, id.m.cfg.GUID
		id.send(rej)
	}
}
