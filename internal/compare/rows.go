package main

import "fmt"

const (
	kib = 1 << 10
	mib = 1 << 20
	gib = 1 << 30
)

// A row sets one figure of Verbena's against a peer's, or against a fixed limit.
type row struct {
	name, work string
	metric     metric
	ours, peer probe
	// target bounds the ratio or, without a peer, the figure itself; 0 is none.
	// It is an upper bound for a metric of which less is better.
	target float64
}

// A part is one table.
type part struct {
	name   string
	rounds int
	rows   []row
}

func (p part) probes() (all []probe) {
	for _, r := range p.rows {
		if all = append(all, r.ours); r.peer.run != nil {
			all = append(all, r.peer)
		}
	}
	return all
}

func parts() []part {
	var (
		none     probe
		write    = verbenaBench("--link shm --op write --size 64k --memory alloc")
		latency  = verbenaBench("--link shm --op send --size 8 --latency")
		udpWrite = verbenaBench("--link udp --op write --size 64k")
		small    = "--link shm --op send --size 8"
		tagBW    = ucx(overSHM, "tag_bw", 64*kib)
		tcpLat   = ucx(overTCP, "tag_lat", 8)
		swarm    = func(link string) probe {
			return verbenaBench(fmt.Sprintf("--link %s --qps 100000 --active 64", link)).once()
		}
	)
	return []part{{"peers", 5, []row{
		{"write", "One host, 64 KiB write, allocated memory", bandwidth, write, ucx(overSHM, "ucp_put_bw", 64*kib), 1},
		{"send", "One host, 64 KiB send, heap memory", bandwidth, verbenaBench("--link shm --op send --size 64k --memory heap"), tagBW, 1.5},
		{"latency", "One host, 8 B send latency", delay, latency, ucx(overSHM, "tag_lat", 8), 1.5},
		{"rate", "One host, 8 B sends a second", rate, verbenaBench(small), ucx(overSHM, "tag_bw", 8), 1},
		{"udp-write", "UDP on loopback, 64 KiB write", bandwidth, udpWrite, ucx(overTCP, "tag_bw", 64*kib), 1.5},
		{"udp-latency", "UDP on loopback, 8 B send latency", delay, verbenaBench("--link udp --op send --size 8 --latency"), tcpLat, 1},
		{"stream", "`stream` on one host, bulk", bandwidth, verbenaBench("--link shm --op stream --size 128k"), iperf(loopback), 3},
		{"xts", "Read through an AES-256-XTS key", bandwidth, verbenaBench("--link self --op read --size 64k --key xts"), opensslXTS(), 1.5},
		{"crc32c", "Read through a CRC32C key", bandwidth, verbenaBench("--link self --op read --size 64k --key crc32c"), bareCRC(), 0.5},
		{"c-send", "`verbena run`, 64 KiB send", bandwidth, perftest("ib_send_bw", 64*kib), tagBW, 1},
		{"c-latency", "`verbena run`, 8 B send latency", delay, perftest("ib_send_lat", 8), tcpLat, 0.25},
		{"translate", "`memmap` translation among 10,000 regions", delay, goBenchmark("memmap", "Translate"), none, 20},
		{"pool", "`mkey` pool, one get and put", delay, goBenchmark("mkey", "PoolGetPut"), none, 30},
	}}, {"cliffs", 3, []row{
		{"working-set", "64 KiB writes through 1 GiB of memory", bandwidth,
			verbenaBench("--link shm --op write --size 64k --memory alloc --working-set 1g"), bareCopy(64*kib, gib), 0},
		{"namespaces", "64 KiB write between namespaces, path MTU 1024", bandwidth, benchOverVeth("--op write --size 64k"), iperf(veth), 0},
		{"connections", "64 KiB writes, two connections on two goroutines", bandwidth,
			verbenaBench("--link shm --op write --size 64k --memory alloc --connections 2"), write.as("one connection"), 0},
		{"one-core", "64 KiB send, both processes on one core", bandwidth,
			benchOnOneCore("--link shm --op send --size 64k"), verbenaBench("--link shm --op send --size 64k").as("all cores"), 0},
		{"one-core-latency", "8 B send latency, both processes on one core", delay,
			benchOnOneCore("--link shm --op send --size 8 --latency"), latency.as("all cores"), 0},
		{"one-core-udp", "64 KiB write over UDP, both processes on one core", bandwidth,
			benchOnOneCore("--link udp --op write --size 64k"), udpWrite.as("all cores"), 0},
		{"pooled", "8 B sends a second on pooled queue memory", rate,
			verbenaBench(small + " --queues pooled"), verbenaBench(small + " --queues own").as("own memory"), 0.95},
		{"qps", "100,000 QPs on one host: the larger process's peak", memory, swarm("shm"), none, 256 * mib},
		{"connects", "100,000 QPs on one host: connections a second", connects, swarm("shm"), none, 0},
		{"udp-qps", "100,000 QPs over UDP: the larger process's peak", memory, swarm("udp"), none, 256 * mib},
		{"udp-connects", "100,000 QPs over UDP: connections a second", connects, swarm("udp"), none, 0},
	}}}
}

// A panel is one metric against message size: a table, and half of the chart.
type panel struct {
	title  string
	metric metric
	series []series
}

// A series is one line of a panel. A peer's is dashed, in the colour of the line that it competes with.
type series struct {
	name, colour string
	peer         bool
	largest      int
	at           func(size int) probe
}

// sizes go up in steps of eight, which lead from 8 B to exactly 1 GiB.
func sizes(largest int) (all []int) {
	for size := int64(8); size <= int64(largest); size *= 8 {
		all = append(all, int(size))
	}
	return all
}

func sweepPanels() []panel {
	const green, blue, orange = "#008060", "#0072b2", "#d55e00"
	// Above this size a run is mostly set-up, and latency is only bandwidth again.
	const large = 16 * mib
	ours := func(name, colour string, largest int, flags string) series {
		return series{name, colour, false, largest, func(size int) probe {
			p := verbenaBench(fmt.Sprintf("%s --size %d", flags, size))
			if size > large {
				return p.once()
			}
			return p
		}}
	}
	theirs := func(over ucxTransport, test, colour string) series {
		return series{ucx(over, test, 8).name, colour, true, large, func(size int) probe { return ucx(over, test, size) }}
	}
	return []panel{{"Bandwidth", bandwidth, []series{
		ours("One host, write", green, gib, "--link shm --op write --memory alloc"),
		ours("One host, send", blue, gib, "--link shm --op send --memory heap"),
		ours("UDP, write", orange, gib, "--link udp --op write"),
		theirs(overSHM, "tag_bw", blue),
		theirs(overTCP, "tag_bw", orange),
	}}, {"Latency, one way", delay, []series{
		ours("One host, send", blue, large, "--link shm --op send --latency"),
		ours("UDP, send", orange, large, "--link udp --op send --latency"),
		theirs(overSHM, "tag_lat", blue),
		theirs(overTCP, "tag_lat", orange),
	}}}
}

func sweepProbes(panels []panel) (all []probe) {
	for _, p := range panels {
		for _, size := range sizes(gib) {
			for _, s := range p.series {
				if size <= s.largest {
					all = append(all, s.at(size))
				}
			}
		}
	}
	return all
}
