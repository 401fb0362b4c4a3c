package cm

import (
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mad"
)

// A peerKey names a process of this host, or another host, by the rule of
// link.Info.From. A message is looked up among its sender's IDs only, so nobody
// can speak for another peer.
type peerKey struct {
	process uint64
	host    netip.Addr
}

func keyOf(process uint64, host netip.Addr) peerKey {
	if process != 0 {
		return peerKey{process: process}
	}
	return peerKey{host: plain(host)}
}

// A peer holds the IDs that talk to one process or host. It goes with the last.
type peer struct {
	key      peerKey
	conns    map[uint32]*ID   // by our communication ID
	requests map[uint32]*ID   // the passive ones, by the peer's
	waiting  map[*ID]struct{} // those with an exchange
	route    *route           // the latest, for sharing

	queued []*ID // wait for their turn to send a DREQ
	dreqs  int   // in flight
	heard  time.Time
}

// idsPerBlock is half of what a block allows, which keeps random picks quick.
const idsPerBlock = 1 << 19

// register gives the ID a fresh communication ID at the peer behind path.
func (id *ID) register(path link.Path) error {
	m, info := id.m, path.Info()
	key := keyOf(info.Peer, info.Remote)
	p := m.peers[key]
	if p == nil {
		p = &peer{key: key, conns: map[uint32]*ID{}, requests: map[uint32]*ID{}, waiting: map[*ID]struct{}{}}
	}
	if len(p.conns) >= len(m.blocks)*idsPerBlock {
		block, err := m.fabric.ClaimBlock()
		if err != nil {
			return err
		}
		m.blocks = append(m.blocks, block)
	}
	m.peers[key] = p

	r := *id.route
	r.path, r.peer = path, p
	if p.route == nil || *p.route != r {
		p.route = new(r)
	}
	id.route = p.route

	// The low 24 bits read as a QP number of this device, which lets the
	// processes that share an address tell whose a message is.
	for id.localID = 0; id.localID == 0 || p.conns[id.localID] != nil; {
		id.localID = rand.Uint32()&0xff000fff | m.blocks[rand.N(len(m.blocks))]*link.BlockSize
	}
	p.conns[id.localID] = id
	if id.passive {
		p.requests[id.remoteID] = id
	}
	return nil
}

// end takes a registered ID out of every table.
func (id *ID) end() {
	m, p, was := id.m, id.route.peer, id.state
	id.enter(ended)
	delete(p.conns, id.localID)
	if id.passive {
		delete(p.requests, id.remoteID)
		m.recent.add(id, nil)
	}
	if was == disconnectQueued || was == disconnectSent {
		m.closing--
	}
	if was == disconnectSent {
		p.dreqs--
		p.sendDisconnects()
	}
	if len(p.conns) == 0 {
		delete(m.peers, p.key)
	}
}

// enter changes the state, and ends what belonged to the old one.
func (id *ID) enter(s state) {
	if id.wait != nil {
		id.wait.timer.Stop()
		id.wait = nil
		delete(id.route.peer.waiting, id)
	}
	if id.state == replySent && id.m.accepting[id.qpn] == id {
		delete(id.m.accepting, id.qpn)
	}
	id.state = s
}

// recentSize bounds the requests that are remembered after their end.
const recentSize = 4096

// recent keeps a late copy of a request from being taken for a new one.
type recent struct {
	answers map[requestKey]*mad.Message // nil if the dialer needs none
	order   []requestKey
	next    int
}

type requestKey struct {
	peer        peerKey
	transaction uint64
	id          uint32
}

// add remembers a passive ID's request. The first answer given for it stays.
func (r *recent) add(id *ID, answer *mad.Message) {
	key := requestKey{id.route.peer.key, id.transaction, id.remoteID}
	if _, ok := r.answers[key]; ok {
		return
	}
	if r.answers == nil {
		r.answers = map[requestKey]*mad.Message{}
	}
	if len(r.order) < recentSize {
		r.order = append(r.order, key)
	} else {
		delete(r.answers, r.order[r.next])
		r.order[r.next], r.next = key, (r.next+1)%recentSize
	}
	r.answers[key] = answer
}
