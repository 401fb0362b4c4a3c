package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"runtime/pprof"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/settings"
)

type benchCmd struct {
	Address address `arg:"" optional:"" help:"A host:port where \"verbena bench --listen\" runs."`
	Listen  address `short:"l" placeholder:"ADDR" help:"Serve one client's measurements at host:port, then exit."`

	Op      choice   `placeholder:"write|read|send|atomic|stream" help:"The operation. By default: write, or send with --latency, or read with --key."`
	Size    *size    `placeholder:"SIZE" help:"Bytes in a message: 65536, 64k, 64KiB. By default 64k, or 8 with --latency."`
	Link    choice   `placeholder:"shm|udp|self" help:"Shared memory, RoCEv2 over UDP, or two QPs in one process."`
	Memory  choice   `placeholder:"alloc|heap" help:"Memory from Alloc (the default), or registered Go memory."`
	Latency bool     `help:"Move one message at a time, and time each."`
	Seconds *seconds `placeholder:"N" help:"How long to measure. By default 2, or 0.4 for each row of the table."`
	JSON    bool     `help:"Print one JSON object a line."`

	Key         choice `placeholder:"gather|xts|crc32c" help:"Move the data through a key that gathers, encrypts or checksums."`
	QPs         count  `name:"qps" placeholder:"N" help:"Connect N QPs, and move a message over each in turn."`
	Active      count  `placeholder:"M" help:"With --qps: how many are busy at once. By default 64."`
	WorkingSet  size   `placeholder:"SIZE" help:"Spread the messages over this much memory, in place of one buffer."`
	Connections count  `placeholder:"N" help:"Run N independent connections, each on its own goroutine."`
	Queues      choice `placeholder:"own|pooled" help:"Where queue memory comes from. By default own, or pooled with --qps."`

	CPUProfile string     `name:"cpu-profile" hidden:"" help:"Write a CPU profile to FILE, and the second process's to FILE.peer."`
	Child      netip.Addr `hidden:"" help:"Be the second process, at this address."`
}

func (*benchCmd) Help() string {
	return `With no address it starts a second process on this host. With no flag that picks a
measurement, it prints a table of them. Only completed work counts, and the bytes
that arrive are checked.

Examples:

	verbena bench
	verbena bench --op send --size 8 --latency --link udp --json
	verbena bench --op read --link self --key xts --size 64k
	verbena bench --qps 100000 --active 64
	verbena bench --listen :7471      # on one host,
	verbena bench storage:7471        # and on another`
}

const (
	defaultSize   = 64 << 10
	streamSize    = 128 << 10
	manyQPsSize   = 4 << 10
	smallSize     = 8
	defaultActive = 64
	defaultTime   = 2 * time.Second
	rowTime       = 400 * time.Millisecond
)

// tableRows are the measurements made when no flag picks one.
var tableRows = []bench.Spec{
	{Op: bench.OpWrite, Size: defaultSize},
	{Op: bench.OpRead, Size: defaultSize},
	{Op: bench.OpSend, Size: defaultSize},
	{Op: bench.OpStream, Size: streamSize},
	{Op: bench.OpSend, Size: smallSize},
	{Op: bench.OpAtomic, Size: smallSize},
	{Op: bench.OpSend, Size: smallSize, Latency: true},
	{Op: bench.OpWrite, Size: smallSize, Latency: true},
	{Op: bench.OpRead, Size: smallSize, Latency: true},
}

func (c *benchCmd) picksOne() bool {
	return c.Op != "" || c.Size != nil || c.Latency || c.Key != "" || c.QPs+c.Active != 0 || c.WorkingSet != 0 || c.Queues != ""
}

func (c *benchCmd) Validate() error {
	switch {
	case c.Listen != "" && c.Address != "":
		return errors.New("give --listen or an address to dial, not both")
	case c.Listen+c.Address != "" && c.Link == bench.LinkSelf:
		return errors.New("--link self stays in one process, and takes no address")
	case c.Listen != "" && (c.picksOne() || c.Memory != "" || c.Seconds != nil || c.Connections != 0):
		return errors.New("the client chooses the measurement: with --listen, give only --link and --device")
	}
	for _, spec := range c.specs() {
		if err := spec.Check(); err != nil {
			return err
		}
	}
	return nil
}

func (c *benchCmd) specs() []bench.Spec {
	rows, duration := tableRows, rowTime
	if c.picksOne() {
		rows, duration = []bench.Spec{c.picked()}, defaultTime
	}
	if c.Seconds != nil {
		duration = time.Duration(*c.Seconds)
	}
	var specs []bench.Spec
	for _, s := range rows {
		s.Duration, s.Heap, s.Connections = duration, c.Memory == "heap", int(c.Connections)
		specs = append(specs, s)
	}
	return specs
}

func (c *benchCmd) picked() bench.Spec {
	s := bench.Spec{
		Op: bench.OpWrite, Size: defaultSize, Latency: c.Latency, Key: string(c.Key), WorkingSet: int(c.WorkingSet),
		QPs: int(c.QPs), Active: cmp.Or(int(c.Active), min(int(c.QPs), defaultActive)),
		Pooled: c.Queues == "pooled" || c.Queues == "" && c.QPs > 0,
	}
	switch {
	case c.Op != "":
		s.Op = string(c.Op)
	case c.Key != "":
		s.Op = bench.OpRead
	case c.Latency:
		s.Op = bench.OpSend
	}
	switch {
	case c.Size != nil:
		s.Size = int(*c.Size)
	case s.Op == bench.OpAtomic || c.Latency && c.Key == "":
		s.Size = smallSize
	case s.Op == bench.OpStream:
		s.Size = streamSize
	case c.QPs > 0:
		s.Size = manyQPsSize
	}
	return s
}

func (c *benchCmd) Run(ctx context.Context, g *globals) error {
	if c.CPUProfile != "" {
		file, err := os.Create(c.CPUProfile)
		if err == nil {
			defer file.Close()
			err = pprof.StartCPUProfile(file)
		}
		if err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	setup := bench.Setup{Device: g.Device, Link: string(c.Link), Active: int(c.Active)}
	if setup.Addr = c.Child; c.Child.IsValid() {
		return bench.ServeParent(setup, os.Stdin, os.Stdout)
	}
	if c.Listen == "" && c.Address == "" {
		return c.runHere(ctx, setup)
	}
	dev, err := setup.Open()
	if err != nil {
		return err
	}
	defer dev.Close()
	if c.Listen != "" {
		server, err := bench.Listen(dev, string(c.Listen))
		if err != nil {
			return err
		}
		announce(server.Addr(), dev)
		return server.Serve(ctx)
	}
	client, err := bench.Dial(ctx, dev, string(c.Address))
	if err != nil {
		return err
	}
	return c.measure(ctx, client, &benchTable{device: dev.Name()})
}

// runHere measures on this host, over each link in turn.
func (c *benchCmd) runHere(ctx context.Context, setup bench.Setup) error {
	env, err := settings.FromEnv()
	if err != nil {
		return err
	}
	setup.Addr = bench.Loopback()
	dev, err := setup.Open()
	if err != nil {
		return err
	}
	setup.Device = dev.Name()
	dev.Close()

	links := []string{setup.Link}
	switch {
	case setup.Link != "" || setup.Device != verbena.Software:
	case env.Link != "" && env.Link != settings.LinkAuto:
		links = []string{env.Link}
	case c.picksOne():
		links = []string{settings.LinkSHM}
	default:
		links = []string{settings.LinkSHM, settings.LinkUDP}
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	table := &benchTable{device: setup.Device}
	for _, setup.Link = range links {
		client, err := bench.Local(ctx, setup, func(s bench.Setup) *exec.Cmd { return exec.Command(self, c.childArgs(s)...) })
		if err == nil {
			err = c.measure(ctx, client, table)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *benchCmd) childArgs(s bench.Setup) []string {
	args := []string{"bench", "--child", s.Addr.String(), "--device", s.Device}
	if s.Link != "" {
		args = append(args, "--link", s.Link)
	}
	if c.CPUProfile != "" {
		args = append(args, "--cpu-profile", c.CPUProfile+".peer")
	}
	return args
}

// measure makes and prints the measurements, and closes the client.
func (c *benchCmd) measure(ctx context.Context, client *bench.Client, table *benchTable) (err error) {
	defer func() { err = errors.Join(err, client.Close()) }()
	for _, spec := range c.specs() {
		result, err := client.Run(ctx, spec)
		if err != nil && !errors.Is(err, bench.ErrMismatch) {
			return err
		}
		if c.JSON {
			err = cmp.Or(err, json.NewEncoder(os.Stdout).Encode(result))
		} else {
			err = cmp.Or(err, table.print(os.Stdout, result))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
