package cm

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mad"
	"github.com/verbena-rdma/verbena/internal/roce"
)

// Bounds on the messages that wait for room. Beyond them a message counts as
// lost, and the protocol's repeats make up for it.
const (
	outboxPerPath = 1024
	outboxTotal   = 16 * outboxPerPath

	shortestFlush = 200 * time.Microsecond
	longestFlush  = 50 * time.Millisecond
)

// An outbox holds messages, in order, for paths that are full.
type outbox struct {
	queues   map[link.Path]*backlog
	total    int
	timer    *time.Timer
	interval time.Duration
	psn      roce.PSN
	stopped  bool
}

type backlog struct {
	messages []*[mad.Size]byte
	moved    time.Time
}

func (m *Manager) send(path link.Path, msg *mad.Message) {
	o := &m.out
	var wire [mad.Size]byte
	msg.Put(&wire)
	q := o.queues[path]
	if o.stopped || q == nil && o.transmit(path, &wire) || o.total == outboxTotal {
		return
	}
	if q == nil {
		if o.queues == nil {
			o.queues = map[link.Path]*backlog{}
			o.timer = time.AfterFunc(shortestFlush, m.flush)
		}
		q = &backlog{moved: time.Now()}
		o.queues[path], o.interval = q, shortestFlush
		o.timer.Reset(o.interval)
	}
	if len(q.messages) < outboxPerPath {
		q.messages = append(q.messages, new(wire))
		o.total++
	}
}

// transmit reports whether the path had room.
func (o *outbox) transmit(path link.Path, wire *[mad.Size]byte) bool {
	h := roce.Header{Opcode: roce.UD | roce.SendOnly, DestQP: mad.QPN, SrcQP: mad.QPN, QKey: mad.QKey, PSN: o.psn}
	path.Begin()
	defer path.End()
	packet := path.Next(h.Size(mad.Size), true)
	if packet == nil {
		return false
	}
	copy(h.Put(packet, mad.Size), wire[:])
	o.psn = o.psn.Add(1)
	return true
}

func (m *Manager) flush() {
	m.mu.Lock()
	defer m.mu.Unlock()
	o, now := &m.out, time.Now()
	o.interval = min(2*o.interval, longestFlush)
	for path, q := range o.queues {
		for len(q.messages) > 0 && o.transmit(path, q.messages[0]) {
			q.messages, q.moved, o.interval = q.messages[1:], now, shortestFlush
			o.total--
		}
		if len(q.messages) == 0 || now.Sub(q.moved) > patience {
			o.total -= len(q.messages)
			delete(o.queues, path)
		}
	}
	if len(o.queues) > 0 {
		o.timer.Reset(o.interval)
	}
}

func (o *outbox) stop() {
	if o.timer != nil {
		o.timer.Stop()
	}
	*o = outbox{stopped: true}
}
