package settings

import (
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// check parses each good text to its value, and wants each bad one's error to hold its phrase.
func check[T comparable](t *testing.T, parse func(string) (T, error), good map[string]T, bad map[string]string) {
	t.Helper()
	for text, want := range good {
		if got, err := parse(text); got != want || err != nil {
			t.Errorf("%q: got %v, %v; want %v", text, got, err, want)
		}
	}
	for text, phrase := range bad {
		if got, err := parse(text); err == nil || !strings.Contains(err.Error(), phrase) {
			t.Errorf("%q: got %v, %v; want an error with %q", text, got, err, phrase)
		}
	}
}

func TestParseSize(t *testing.T) {
	check(t, ParseSize,
		map[string]int{
			"65536": 65536, "64k": 65536, "64KiB": 65536, " 64 KB\r\n": 65536, "64\u00a0Ki": 65536,
			"0": 0, "010": 10, "8B": 8, "1.5M": 3 << 19, "1 gib": 1 << 30, "2T": 2 << 40,
		},
		map[string]string{
			"": "not a size", "k": "not a size", "-1": `"-1"`, "64x": `"64x"`, "6 4k": "not a size", "1,5k": "not a size",
			"8ib": "not a size", "1.5": "whole number", "9999999999T": "too large",
		})
}

func TestParseDuration(t *testing.T) {
	check(t, ParseDuration,
		map[string]time.Duration{"2ms": 2e6, " 2 MS ": 2e6, "250µs": 25e4, "1m 30s": 90e9, "1.5S": 15e8, "0": 0},
		map[string]string{"": "not a duration", "5": `"5"`, "-1s": `"-1s"`, "1 0s": "not a duration"})
}

func joinedHostPort(s string) (string, error) {
	host, port, err := ParseHostPort(s)
	return net.JoinHostPort(host, strconv.Itoa(int(port))), err
}

func TestParseHostPort(t *testing.T) {
	check(t, joinedHostPort,
		map[string]string{
			"Host:7471": "host:7471", " 127.0.0.1 : 80 ": "127.0.0.1:80", "[::1]:7471": "[::1]:7471", ":7471": ":7471",
			"[ FE80::1%Eth0 ] :0": "[fe80::1%Eth0]:0",
		},
		map[string]string{
			"host": `"host"`, "::1:7471": "[::1]:7471", "host:": "port", "host:65536": "65535", "host:http": "port", "a b:1": "not an address",
		})
}

func TestParseAddrs(t *testing.T) {
	check(t, func(s string) (string, error) {
		addrs, err := ParseAddrs(s)
		return fmt.Sprint(addrs), err
	},
		map[string]string{
			"127.0.0.2": "[127.0.0.2]", " 127.0.0.2 , [::1], ": "[127.0.0.2 ::1]", "::FFFF:127.0.0.2 127.0.0.2": "[127.0.0.2]",
		},
		map[string]string{",": "no IP address", "127.0.0.1:80": "without a port", "0.0.0.0": "0.0.0.0", "224.0.0.1": "224.0.0.1"})
}

func TestParseFaults(t *testing.T) {
	usual := Faults{Drop: 0.01, Reorder: 0.05, Seed: 7}
	check(t, ParseFaults,
		map[string]Faults{
			"drop=0.01,reorder=0.05,seed=7":        usual,
			" DROP = 1 % ; Reorder=5%, SEED = 7, ": usual,
			"loss=1e-2 reorder = 0.05 seed=7":      usual,
			"dup=1,corrupt=0.5,delay=2 ms":         {Duplicate: 1, Corrupt: 0.5, Delay: 2e6},
			"down":                                 {Down: true},
			"down=0":                               {},
			"down = False":                         {},
			"down=1":                               {Down: true},
			"down=0s":                              {Down: true},
			"delay=2 MS DOWN seed=7":               {Delay: 2e6, Down: true, Seed: 7},
			"Down=1.5s":                            {DownAfter: 15e8},
			"qperror=100":                          {QPErrorAfter: 100},
			"qp_error_after=3,seed=184467440737095516": {QPErrorAfter: 3, Seed: 184467440737095516},
		},
		map[string]string{
			"dorp=0.1": `"dorp"`, "drop": "drop", "drop=2": "drop is 2", "drop=nan": "drop is NaN", "reorder=-1": "reorder",
			"drop=0,01": `"01"`, "delay=5": "delay=5", "drop=0.1,loss=0.2": "twice", "seed=-1": "seed=-1",
			"qperror=x": "qperror=x", "down=maybe": "down=maybe",
		})
}

func TestParseEnvironment(t *testing.T) {
	s, err := Parse([]string{
		"PATH=/bin", "VERBENA=x", "VERBENA_LINK= UDP ", "verbena_addr=127.0.0.9", "VERBENA_DEVICE= mlx5_0",
		"VERBENA_FAULTS=drop=0.5", "VERBENA_PCAP=/tmp/A b.pcap", "VERBENA_LOG=Warn",
	})
	if err != nil {
		t.Fatal(err)
	}
	if s.Link != LinkUDP || !slices.Equal(s.Addrs, []netip.Addr{netip.MustParseAddr("127.0.0.9")}) ||
		s.Device != "mlx5_0" || *s.Faults != (Faults{Drop: 0.5}) || s.Capture != "/tmp/A b.pcap" {
		t.Errorf("got %+v", s)
	}
	if !s.Log.Enabled(t.Context(), slog.LevelWarn) || s.Log.Enabled(t.Context(), slog.LevelInfo) {
		t.Error("the logger has the wrong level")
	}
	if s, err := Parse([]string{"VERBENA_FAULTS= ", "VERBENA_LOG=off"}); err != nil || s.Faults != nil || s.Log != nil {
		t.Errorf("empty values: %+v, %v", s, err)
	}
	for _, entry := range []string{
		"VERBENA_LNK=udp", "VERBENA_LNK=", "VERBENA_LINK=tcp", "VERBENA_ADDR=here", "VERBENA_FAULTS=drop=x", "VERBENA_LOG=loud",
	} {
		name, _, _ := strings.Cut(entry, "=")
		if _, err := Parse([]string{entry}); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v", entry, err)
		}
	}
	if _, err := Parse([]string{"VERBENA_LINK=udp", "verbena_link=shm"}); err == nil {
		t.Error("two spellings with two values were accepted")
	}
}

// Whatever is accepted is in range, and means the same with spaces around it and when written out again.
func FuzzSettings(f *testing.F) {
	for _, seed := range []string{"64KiB", "1.5 s", "[::1]:7471", "127.0.0.1, ::1", "drop=1%,down=2s,seed=7", "debug"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, s string) {
		stable(t, s, ParseSize, strconv.Itoa)
		stable(t, s, ParseDuration, time.Duration.String)
		stable(t, s, joinedHostPort, func(s string) string { return s })
		stable(t, s, ParseFaults, func(f Faults) string {
			text := fmt.Sprintf("drop=%v,dup=%v,reorder=%v,corrupt=%v,delay=%v,qperror=%d,seed=%d",
				f.Drop, f.Duplicate, f.Reorder, f.Corrupt, f.Delay, f.QPErrorAfter, f.Seed)
			if f.Down || f.DownAfter > 0 {
				text += ",down=" + f.DownAfter.String()
			}
			return text
		})
		for _, name := range Variables() {
			if _, err := Parse([]string{name + "=" + s}); err != nil && !strings.Contains(err.Error(), name) {
				t.Errorf("%v does not name %s", err, name)
			}
		}
	})
}

func stable[T comparable](t *testing.T, s string, parse func(string) (T, error), format func(T) string) {
	want, err := parse(s)
	if err != nil {
		return
	}
	for _, again := range []string{" " + s + "\t", format(want)} {
		if got, err := parse(again); got != want || err != nil {
			t.Errorf("%q is %v, but %q is %v, %v", s, want, again, got, err)
		}
	}
}

func TestEveryVariableIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/settings.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range Variables() {
		if !strings.Contains(string(page), "| `"+name+"` |") {
			t.Errorf("docs/settings.md has no row for %s", name)
		}
	}
}
