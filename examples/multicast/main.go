// Multicast is a roll call over datagrams. Members join a group, and answer
// whoever calls it with their names:
//
//	multicast -name ada &
//	multicast -name bob &
//	multicast
//
// To cross a network, give each host its own address with -addr.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net/netip"
	"os"
	"os/signal"
	"time"

	"github.com/verbena-rdma/verbena"
)

const (
	maxName  = 64
	slots    = 64
	slotSize = verbena.GRHSize + maxName
	resend   = 100 * time.Millisecond
)

func main() {
	var addr, group netip.Addr
	flag.TextVar(&addr, "addr", netip.MustParseAddr("127.0.0.1"), "this host's `address`")
	flag.TextVar(&group, "group", netip.MustParseAddr("239.74.71.1"), "the multicast `group`")
	name := flag.String("name", "", "be a member with this name, until interrupted")
	wait := flag.Duration("wait", time.Second, "how long a call waits for answers")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	n, err := open(verbena.Options{Addrs: []netip.Addr{addr}})
	if err != nil {
		log.Fatal(err)
	}
	if *name != "" {
		err = n.answer(ctx, group, *name)
	} else {
		ctx, cancel := context.WithTimeout(ctx, *wait)
		defer cancel()
		err = n.call(ctx, group, os.Stdout)
	}
	if err = errors.Join(err, n.dev.Close()); err != nil {
		log.Fatal(err)
	}
}

// A node is a datagram QP with its receive buffers posted.
type node struct {
	dev            *verbena.Device
	addr           netip.Addr
	pd             *verbena.PD
	qp             *verbena.QP
	sent, received *verbena.CQ
	buffers        *verbena.Region
}

func open(o verbena.Options) (*node, error) {
	dev, err := verbena.OpenWith("", o)
	if err != nil {
		return nil, err
	}
	n := &node{dev: dev, addr: o.Addrs[0]}
	if err := n.setUp(); err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	return n, nil
}

func (n *node) setUp() (err error) {
	if n.pd, err = n.dev.NewPD(); err != nil {
		return err
	}
	if n.sent, err = n.dev.NewCQ(verbena.CQConfig{}); err != nil {
		return err
	}
	if n.received, err = n.dev.NewCQ(verbena.CQConfig{}); err != nil {
		return err
	}
	if n.buffers, err = n.pd.Alloc(slots*slotSize, verbena.LocalWrite); err != nil {
		return err
	}
	if n.qp, err = n.pd.NewQP(verbena.QPConfig{Type: verbena.UD, SendCQ: n.sent, RecvCQ: n.received, Inline: maxName}); err != nil {
		return err
	}
	err = n.qp.Activate(verbena.DefaultQKey)
	for slot := 0; slot < slots && err == nil; slot++ {
		err = n.post(slot)
	}
	return err
}

func (n *node) slot(i int) verbena.Span { return n.buffers.Slice(i*slotSize, (i+1)*slotSize) }

func (n *node) post(slot int) error {
	_, err := n.qp.PostRecv([]verbena.Receive{{ID: uint64(slot), Local: n.slot(slot)}})
	return err
}

// send returns once the datagram has left, which says nothing of its arrival.
func (n *node) send(to *verbena.Destination, text string) error {
	if _, err := n.qp.Post([]verbena.Request{{Op: verbena.OpSend, Inline: []byte(text), To: to}}); err != nil {
		return err
	}
	var done [1]verbena.Completion
	if _, err := n.sent.Wait(context.Background(), done[:]); err != nil {
		return err
	}
	return done[0].Err()
}

// receive hands each datagram to handle, with the way back to its sender, until ctx ends.
func (n *node) receive(ctx context.Context, handle func(text string, sender *verbena.Destination) error) error {
	var done [1]verbena.Completion
	for {
		if _, err := n.received.Wait(ctx, done[:]); ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		got := done[0]
		if err := got.Err(); err != nil {
			return err
		}
		buf := n.slot(int(got.ID)).Bytes()
		sender, err := n.pd.NewReply(got, buf, verbena.DefaultQKey)
		if err != nil {
			return err
		}
		err = handle(string(buf[verbena.GRHSize:got.Len]), sender)
		if err = errors.Join(err, sender.Close(), n.post(int(got.ID))); err != nil {
			return err
		}
	}
}

// answer joins the group, and gives every caller its name.
func (n *node) answer(ctx context.Context, group netip.Addr, name string) error {
	members, err := n.qp.Join(ctx, group, n.addr)
	if err != nil {
		return err
	}
	defer members.Close()
	return n.receive(ctx, func(_ string, caller *verbena.Destination) error { return n.send(caller, name) })
}

// call prints each member that answers. Datagrams can be lost, so it calls again and again.
func (n *node) call(ctx context.Context, group netip.Addr, out io.Writer) error {
	members, err := n.qp.Join(ctx, group, n.addr)
	if err != nil {
		return err
	}
	defer members.Close()
	heard := map[string]bool{"": true} // the empty datagram is our own call
	for err == nil && ctx.Err() == nil {
		round, cancel := context.WithTimeout(ctx, resend)
		if err = n.send(members, ""); err == nil {
			err = n.receive(round, func(name string, member *verbena.Destination) (err error) {
				if !heard[name] {
					heard[name] = true
					_, err = fmt.Fprintf(out, "%q at %v\n", name, member.Address().GID)
				}
				return err
			})
		}
		cancel()
	}
	return err
}
