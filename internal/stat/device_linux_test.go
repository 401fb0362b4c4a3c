package stat_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/stat"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestMain(m *testing.M) {
	testenv.PlayRole(map[string]func([]string){"stranger": stranger})
	os.Exit(m.Run())
}

// stranger is another user. It says how many devices it finds, and how many
// bytes it gets from the socket that it is told of. Then it takes a name of the
// first user's, and serves a report there.
func stranger(args []string) {
	testenv.BecomeNobody()
	reports, findErr := stat.ReadAll(context.Background())
	c, dialErr := net.Dial("unix", args[0])
	l, listenErr := net.Listen("unix", args[0]+"0")
	if findErr != nil || dialErr != nil || listenErr != nil {
		panic(fmt.Sprint(findErr, dialErr, listenErr))
	}
	n, _ := io.Copy(io.Discard, c)
	fmt.Println(len(reports), n)
	for {
		c, err := l.Accept()
		if err != nil {
			panic(err)
		}
		fmt.Fprintln(c, `{"device": "forged"}`)
		c.Close()
	}
}

// In a namespace of its own, the test's devices are all that there are.
func TestReadAllOfRealDevices(t *testing.T) {
	ip := testenv.OwnNetwork(t)
	if ip == nil {
		return
	}
	ip("link set lo up")
	readAll := func(want int) []stat.Report {
		t.Helper()
		reports, err := stat.ReadAll(t.Context())
		if err != nil || len(reports) != want {
			t.Fatalf("want %d reports, got %+v, %v", want, reports, err)
		}
		return reports
	}
	readAll(0)

	p := verbenatest.NewPair(t, nil)
	if err := p.Client.Conn.Write(t.Context(), p.Client.Alloc(5000).Span(), p.Server.Alloc(5000).Remote()); err != nil {
		t.Fatal(err)
	}
	reports := readAll(2)
	client := reports[max(0, slices.IndexFunc(reports, func(r stat.Report) bool { return slices.Contains(r.Addrs, p.Client.Addr) }))]
	if client.PID != os.Getpid() || client.Counters.BytesSent != 5000 || len(client.QPs) != 1 {
		t.Fatalf("the client's report is %+v", client)
	}
	if qp := client.QPs[0]; qp.QPN != p.Client.Conn.QP().Num() || qp.State != "RTS" || qp.Peer != p.Server.Addr ||
		qp.PeerQPN != p.Server.Conn.QP().Num() || qp.Link != string(p.Client.Conn.QP().Link()) {
		t.Errorf("the client's QP is %+v", qp)
	}

	var found, got int
	testenv.Spawn(t, 0, "stranger", "@verbena-stat/1/0/"+client.ID).Hear(&found, &got)
	if found != 0 || got != 0 {
		t.Errorf("another user found %d devices, and read %d bytes of one", found, got)
	}
	readAll(2)

	if err := p.Server.Device.Close(); err != nil {
		t.Fatal(err)
	}
	readAll(1)
}
