package bench

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena"
)

// A Server is the passive side of one client's measurements.
type Server struct {
	pd       *verbena.PD
	listener *verbena.Listener
	control  control
}

// Listen starts to listen for a client.
func Listen(dev *verbena.Device, address string) (*Server, error) {
	pd, err := dev.NewPD()
	if err != nil {
		return nil, err
	}
	l, err := pd.Listen(address)
	if err != nil {
		pd.Close()
		return nil, err
	}
	return &Server{pd: pd, listener: l}, nil
}

// Addr returns the address that the server listens at.
func (s *Server) Addr() netip.AddrPort { return s.listener.Addr() }

func greets(data []byte) bool { return string(bytes.TrimRight(data, "\x00")) == greeting }

// Serve serves one client until it leaves, and closes the server.
func (s *Server) Serve(ctx context.Context) error {
	defer s.pd.Close()
	for s.control.conn == nil {
		request, err := s.listener.Next(ctx)
		if err != nil {
			return err
		}
		if !greets(request.Data()) {
			_ = request.Reject([]byte(greeting))
		} else if s.control.conn, err = request.Accept(ctx, controlConfig()); err != nil {
			return err
		}
	}
	s.listener.Close()
	watched, stop := s.control.watch(ctx)
	defer stop()
	for {
		// The client's last message may come together with the end of the connection.
		m, err := s.control.receive(ctx)
		switch {
		case err != nil:
			return s.control.giveUp(err)
		case m.Step == stepLeave:
			return nil
		case m.Step != stepStart:
			return s.control.giveUp(outOfStep(m))
		}
		r, err := newRun(s.pd.Device(), *m.Spec, m.Seed)
		if err != nil {
			return s.control.giveUp(err)
		}
		if err = s.follow(watched, r); err != nil {
			err = s.control.giveUp(err)
		}
		if r.close(); err != nil {
			return err
		}
	}
}

func outOfStep(m message) error { return fmt.Errorf("the client asked for %q out of turn", m.Step) }

func (s *Server) follow(ctx context.Context, r *run) error {
	port, err := r.listen(s.control.conn.LocalAddr().Addr())
	if err == nil {
		err = s.control.send(ctx, message{Port: port})
	}
	if err == nil {
		err = r.open(ctx)
	}
	for err == nil {
		var m message
		if m, err = s.control.receive(ctx); err != nil {
			break
		}
		switch m.Step {
		case stepRound:
			if err = s.control.send(ctx, message{}); err == nil {
				err = inParallel(ctx, len(r.lanes), func(ctx context.Context, i int) error { return r.lanes[i].follow(ctx) })
			}
		case stepCheck:
			if err = r.check(m.Counts); err == nil {
				err = s.control.send(ctx, message{})
			}
		case stepFinish:
			return s.control.send(ctx, message{Footprint: r.footprint()})
		default:
			err = outOfStep(m)
		}
	}
	return err
}
