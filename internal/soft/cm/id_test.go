package cm

import (
	"bytes"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/gopacket/gopacket/pcapgo"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/link/sim"
	"github.com/verbena-rdma/verbena/internal/mad"
)

// events collects what IDs report.
type events chan delivery

func (e events) Handle(id *ID, ev Event) { e <- delivery{id, ev} }

func (e events) next(t *testing.T, want EventType) delivery {
	t.Helper()
	d := <-e
	if d.ev.Type != want {
		t.Fatalf("got event %+v, want type %d", d.ev, want)
	}
	return d
}

// requestBetween sends one from a new ID to a new listener that takes every type.
func requestBetween(t *testing.T, a, b *node, typ driver.QPType, p Params) (x, y *ID, xs, ys events) {
	xs, ys = make(events, 8), make(events, 8)
	l := b.m.NewID(mad.SpaceIB, 0, ys)
	wantErr(t, l.Listen(0), nil)
	x = a.m.NewID(mad.SpaceIB, typ, xs)
	wantErr(t, x.Connect(p), driver.ErrInvalid)
	wantErr(t, x.Resolve(netip.Addr{}, netip.AddrPortFrom(addrB, l.LocalAddr().Port())), nil)
	wantErr(t, x.Connect(p), nil)
	d := ys.next(t, EventRequest)
	if d.ev.Listener != l || d.id.Type() != typ {
		t.Errorf("request %+v has type %v", d.ev, d.id.Type())
	}
	l.Close()
	return x, d.id, xs, ys
}

func TestManagedQPs(t *testing.T) {
	for _, typ := range []driver.QPType{driver.RC, driver.UC} {
		pair(t, lossy(1), func(t *testing.T, a, b *node, _ driver.Listener) {
			p, q := newQP(), newQP()
			p.typ, q.typ = typ, typ
			x, y, xs, ys := requestBetween(t, a, b, typ, Params{ConnParams: wishes, QP: p})
			wantErr(t, y.Accept(Params{ConnParams: wishes, QP: q}), nil)
			q.check(t, driver.StateRTS) // C programs post at once
			xs.next(t, EventEstablished)
			ys.next(t, EventEstablished)
			checkJoined(t, p, q)

			wantErr(t, y.Disconnect(), nil)
			xs.next(t, EventDisconnected)
			ys.next(t, EventDisconnected)
			p.check(t, driver.StateRTS)
			wantErr(t, x.Disconnect(), nil)
			p.check(t, driver.StateError)
		})
	}
}

func TestQPThatCannotConnect(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, _ driver.Listener) {
		p := newQP()
		p.state = driver.StateError
		_, y, xs, ys := requestBetween(t, a, b, driver.RC, Params{QP: p})
		wantErr(t, y.Accept(Params{QP: p}), driver.ErrState)
		wantErr(t, y.Accept(Params{QP: newQP()}), nil)
		wantErr(t, xs.next(t, EventConnectError).ev.Err, driver.ErrState)
		ys.next(t, EventRejected)
	})
}

func TestExternalQPs(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, _ driver.Listener) {
		p, q := newQP(), newQP()
		x, y, xs, ys := requestBetween(t, a, b, driver.RC, Params{ConnParams: wishes, QPN: p.num})
		wantErr(t, x.move(p, driver.StateRTR), driver.ErrInvalid)
		wantErr(t, x.Establish(), driver.ErrInvalid)
		wantErr(t, y.ready(q), nil)
		wantErr(t, y.Accept(Params{ConnParams: wishes, QPN: q.num}), nil)
		xs.next(t, EventResponse)
		time.Sleep(time.Minute) // MRAs keep the listener waiting
		wantErr(t, x.ready(p), nil)
		wantErr(t, x.Establish(), nil)
		ys.next(t, EventEstablished)
		checkJoined(t, p, q)
	})
}

func TestSIDR(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, _ driver.Listener) {
		_, err := a.m.Resolve(t.Context(), server, nil)
		wantErr(t, err, driver.ErrNoListener) // the listener is in another port space

		announced := must(b.m.Announce(server, 77, 0x1111, []byte("here")))
		a.drop(mad.SIDRREP, 2)
		b.drop(mad.SIDRREQ, 2)
		s := must(a.m.Resolve(t.Context(), server, nil))
		if s.QPN != 77 || s.QKey != 0x1111 || s.Address.GID.Addr() != addrB || !bytes.Equal(s.Data, padded("here", driver.MaxServiceData)) {
			t.Errorf("resolved %+v", s)
		}
		announced.Close()
		_, err = a.m.Resolve(t.Context(), server, nil)
		wantErr(t, err, driver.ErrNoListener)

		_, y, xs, _ := requestBetween(t, a, b, driver.UD, Params{})
		y.Close()
		wantRejected(t, xs.next(t, EventUnreachable).ev.Err, mad.StatusRejected)
		a.checkEmpty(t)
		b.checkEmpty(t)
	})
}

func TestJoin(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, _ *node, _ driver.Listener) {
		_, err := a.m.Join(t.Context(), addrA, addrB)
		wantErr(t, err, driver.ErrInvalid)
		g := must(a.m.Join(t.Context(), netip.Addr{}, netip.MustParseAddr("239.1.2.3")))
		want := driver.GID{10: 0xff, 0xff, 239, 1, 2, 3}
		if s := g.Group(); s.Address.GID != want || s.QPN != 0xffffff || s.QKey != 0x01234567 {
			t.Errorf("group is %+v", s)
		}
		g.Close()
		g.Close()
	})
}

// linuxRequest returns the REQ of a captured rping.
func linuxRequest(t testing.TB) []byte {
	f := must(os.Open("../../../testdata/wire/cm-rping.pcap"))
	defer f.Close()
	frame, _, err := must(pcapgo.NewReader(f)).ReadPacketData()
	if err != nil {
		t.Fatal(err)
	}
	const icrc = 4
	return frame[len(frame)-icrc-mad.Size : len(frame)-icrc]
}

func TestRequestFromLinux(t *testing.T) {
	pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
		a.drop(0, forever)
		b.injectBytes(addrA, linuxRequest(t))
		accepted := accept(l, wishes)
		time.Sleep(time.Second)
		rep := a.seen(mad.REP)[0]
		if rep.RemoteID != 0xcc2565bc || rep.Transaction != 0x2bc6525cc || rep.ReadDepth != 1 || rep.ResponderDepth != 1 {
			t.Errorf("answered %+v", rep)
		}
		b.inject(addrA, mad.Message{Kind: mad.RTU, LocalID: rep.RemoteID, RemoteID: rep.LocalID})
		y := <-accepted
		// In the capture, the listener's first request has the PSN of the dialer's REQ.
		if r := y.qp.rtr; r.DestQPN != 0x21 || y.qp.rts.SendPSN != 0xe62804 || r.RecvPSN != rep.PSN || r.PathMTU != 1024 || y.RemoteAddr().Port() != 0xce18 {
			t.Errorf("connected with %+v to %v", r, y.RemoteAddr())
		}
	})
}

// FuzzReceive aims runs of any messages at IDs in every state. Each takes three
// bytes: its kind, the ID that it names, and a reason.
func FuzzReceive(f *testing.F) {
	for kind := range byte(9) {
		f.Add([]byte{kind, 0, 8, kind, 1, 26, kind, 2, 0, kind, 3, 1, kind, 4, 28})
	}
	var req mad.Message
	if err := req.Parse(linuxRequest(f)); err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		pair(t, sim.Config{}, func(t *testing.T, a, b *node, l driver.Listener) {
			_, y := connect(t, a, l)
			a.drop(0, forever)
			ids := []*ID{y.Conn.(*conn).id}
			for i, typ := range []driver.QPType{driver.RC, driver.UD} {
				id := b.m.NewID(mad.SpaceTCP, typ, HandlerFunc(func(*ID, Event) {}))
				wantErr(t, id.Resolve(addrB, netip.AddrPortFrom(addrA, 1)), nil)
				wantErr(t, id.Connect(Params{}), nil)
				msg := req
				msg.LocalID += uint32(i)
				b.inject(addrA, msg)
				ids = append(ids, id, must(l.Next(t.Context())).(*request).id)
			}
			wantErr(t, ids[2].Accept(Params{QPN: 5}), nil)
			for ; len(script) >= 3; script = script[3:] {
				time.Sleep(time.Millisecond)
				msg, id := req, ids[int(script[1])%len(ids)]
				b.m.mu.Lock()
				msg.LocalID, msg.RemoteID, msg.QPN = id.remoteID, id.localID, id.qpn
				b.m.mu.Unlock()
				msg.Kind, msg.Reason = mad.REQ+mad.Kind(script[0]%9), uint16(script[2])
				b.inject(addrA, msg)
			}
			for _, id := range ids {
				id.Close()
			}
			time.Sleep(2 * decisionPatience)
			b.checkEmpty(t)
		})
	})
}
