package host

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/internal/link"
)

func TestAlone(t *testing.T) {
	if _, err := newAlone(Config{Link: UDP}); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("UDP: %v", err)
	}
	f, err := newAlone(Config{Addrs: []netip.Addr{localhost}})
	d := start(t, f, err)
	s := service(localhost, d.listen(netip.IPv4Unspecified()).Addr.Port())
	if _, _, err := d.Listen(s); !errors.Is(err, link.ErrInUse) {
		t.Errorf("a second listener: %v", err)
	}
	p := must(d.Find(t.Context(), must(d.Source(localhost)).IP, s, false))
	send(p, d.qpn, "me")
	if from := d.expect("me").from; !p.Info().Direct || !p.Info().From(&from) {
		t.Errorf("sent by %+v, got from %+v", p.Info(), from)
	}
	_, release, _ := d.Listen(service(localhost, 1))
	release()
	if _, err := d.Find(t.Context(), localhost, service(localhost, 1), false); !errors.Is(err, link.ErrNoListener) {
		t.Errorf("a released service: %v", err)
	}
	if _, err := d.Route(localhost, netip.MustParseAddr("203.0.113.9"), 1); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("another host: %v", err)
	}
}
