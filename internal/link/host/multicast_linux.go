package host

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/link/shm"
	"github.com/verbena-rdma/verbena/internal/link/udp"
)

// groups is a device's part in multicast.
//
// A sender copies each datagram to the rings of the members on its host, except
// those that will hear the IP multicast that it also sends. Members notify senders
// when they come and go, and a sender looks for notices before each batch.
type groups struct {
	mu     sync.Mutex
	joined map[string]*membership // by topic
	closed bool

	newsMu sync.Mutex
	news   *shm.Name // nil until the device sends to a group
	// edition counts the notices.
	edition uint64
}

// A membership is a mark that any number of Joins share.
type membership struct {
	joins  int
	mark   *shm.Name
	socket *socket // for a mark of topicHears
}

// usesIP reports whether a group's traffic at a local address goes on the network too.
func (f *fabric) usesIP(local, group netip.Addr) bool {
	return local.Is4() == group.Is4() && (f.link == UDP || f.link == Auto && !local.IsLoopback())
}

func (f *fabric) Join(local, group netip.Addr) (func(), error) {
	local, group = plain(local), plain(group)
	a, ok := f.table.view.Load().describe(local)
	if !ok || !group.IsMulticast() {
		return nil, fmt.Errorf("%v cannot join %v: that takes an address of this host and a multicast group", local, group)
	}
	var topics []string
	leave := sync.OnceFunc(func() {
		f.groups.leave(topics)
		_ = f.node.Notify(topicGroups) // senders that miss it only waste a copy
	})
	join := func(topic string, open func() (*socket, error)) error {
		err := f.groups.join(f.node, topic, open)
		if err == nil {
			topics = append(topics, topic)
		}
		return err
	}
	var err error
	if f.usesIP(local, group) {
		err = join(topicHears(group, a.Interface), func() (*socket, error) {
			return f.sockets.open(udp.Config{Addr: local, Interface: a.Interface}, f.handler,
				func(cfg udp.Config) (*udp.Socket, error) { return udp.Join(cfg, group) })
		})
	}
	if err == nil {
		err = join(topicMember(group), func() (*socket, error) { return nil, nil })
	}
	if err == nil {
		err = f.node.Notify(topicGroups)
	}
	if err != nil {
		leave()
		return nil, fmt.Errorf("joining %v: %w", group, err)
	}
	return leave, nil
}

func (g *groups) join(node *shm.Node, topic string, open func() (*socket, error)) (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return shm.ErrClosed
	}
	m := g.joined[topic]
	if m == nil {
		m = &membership{}
		if m.socket, err = open(); err == nil {
			m.mark, err = node.Mark(topic)
		}
		if err != nil {
			m.close()
			return err
		}
		if g.joined == nil {
			g.joined = map[string]*membership{}
		}
		g.joined[topic] = m
	}
	m.joins++
	return nil
}

func (g *groups) leave(topics []string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, topic := range topics {
		if m := g.joined[topic]; m != nil {
			if m.joins--; m.joins == 0 {
				m.close()
				delete(g.joined, topic)
			}
		}
	}
}

func (m *membership) close() {
	m.mark.Release()
	if m.socket != nil {
		m.socket.close()
	}
}

func (g *groups) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, m := range g.joined {
		m.close()
	}
	g.joined, g.closed = nil, true
}

func (g *groups) subscribe(node *shm.Node) (err error) {
	g.newsMu.Lock()
	defer g.newsMu.Unlock()
	if g.news == nil {
		g.news, err = node.Subscribe(topicGroups)
		g.edition++
	}
	return err
}

// latest returns a number that changes whenever the members of any group do.
func (g *groups) latest() uint64 {
	g.newsMu.Lock()
	defer g.newsMu.Unlock()
	if g.news.Notified() {
		g.edition++
	}
	return g.edition
}

// A groupPath sends to each of several paths. It is never full: a member that has
// no room loses the datagram, and holds up no other.
type groupPath struct {
	buffer
	f       *fabric
	info    link.Info
	network link.Path // or nil
	ifname  string

	edition uint64
	paths   []link.Path
	open    int // the length of the packet in buffer, or zero
}

func (f *fabric) newGroupPath(local, group netip.Addr) (link.Path, error) {
	p := &groupPath{f: f, info: link.Info{Kind: link.SHM, Local: local, Remote: group, MTU: maxPathMTU, Lossy: true}}
	if f.usesIP(local, group) {
		switch network, err := f.networkPath(local, group); {
		case err == nil:
			a, _ := f.table.view.Load().describe(local)
			p.network, p.ifname, p.info = network, a.Interface, *network.Info()
		case errors.Is(err, link.ErrNoRoute):
			f.log.Warn("multicast stays on this host", "group", group, "err", err)
		default:
			return nil, err
		}
	}
	return p, f.groups.subscribe(f.node)
}

func (p *groupPath) findMembers() {
	node, local, group := p.f.node, p.info.Local, p.info.Remote
	if p.paths = nil; p.network != nil {
		p.paths = append(p.paths, p.network)
	}
	for _, number := range node.Marked(topicMember(group)) {
		var path link.Path
		var peer *shm.Peer
		var err error
		if p.network != nil && node.Has(topicHears(group, p.ifname), number) {
			continue
		} else if number == node.Number() {
			path, err = node.SelfPath(local, group)
		} else if peer, err = node.Reach(number); err == nil {
			path = peer.Path(local, group)
		}
		if err != nil {
			p.f.log.Warn("cannot reach a member of a group", "group", group, "err", err)
			continue
		}
		p.paths = append(p.paths, path)
	}
}

func (p *groupPath) Info() *link.Info { return &p.info }

func (p *groupPath) Begin() {
	p.Lock()
	if edition := p.f.groups.latest(); edition != p.edition {
		p.edition = edition
		p.findMembers()
	}
}

func (p *groupPath) Next(n int, _ bool) []byte {
	p.commit()
	p.open = n
	return p.bytes[:n]
}

func (p *groupPath) Cancel() { p.open = 0 }

func (p *groupPath) End() {
	p.commit()
	p.Unlock()
}

func (p *groupPath) commit() {
	if p.open == 0 {
		return
	}
	for _, path := range p.paths {
		path.Begin()
		copy(path.Next(p.open, true), p.bytes[:p.open])
		path.End()
	}
	p.open = 0
}
