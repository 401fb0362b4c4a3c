// Package settings reads what people type: sizes, durations, addresses, lists
// of faults and the VERBENA_* environment variables. Spaces and letter case do
// not matter, and whatever is not understood is an error that names it.
package settings

import (
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"
)

// The values of Settings.Link. The empty string means LinkAuto.
const (
	LinkAuto = "auto"
	LinkSHM  = "shm"
	LinkUDP  = "udp"
)

// EmulateConnectX is the value of Settings.Emulate for an NVIDIA ConnectX.
const EmulateConnectX = "connectx"

// Settings choose a device and configure the software adapter. The zero value is the default.
type Settings struct {
	Device string
	Link   string
	Addrs  []netip.Addr
	// Faults is nil if there is to be no fault injector.
	Faults *Faults
	// Capture is the name of a pcap file.
	Capture string
	Log     *slog.Logger
	Pool    Pool

	// Emulate is the identity that C programs see: EmulateConnectX, or empty for our own.
	Emulate string
	// ImportKey, if set, is the AES key under which C programs must wrap their DEKs.
	ImportKey []byte
}

// Pool configures the pool of queue memory. Package verbena explains the fields.
type Pool struct {
	Unit, Min, Max int
	Age            time.Duration
}

const prefix = "VERBENA_"

// variables holds every variable that the project reads. A value arrives
// trimmed, and an empty one does not arrive.
var variables = map[string]func(s *Settings, value string) error{
	"VERBENA_DEVICE": func(s *Settings, v string) error { s.Device = v; return nil },
	"VERBENA_PCAP":   func(s *Settings, v string) error { s.Capture = v; return nil },
	"VERBENA_LINK":   func(s *Settings, v string) (err error) { s.Link, err = ParseLink(v); return err },
	"VERBENA_ADDR":   func(s *Settings, v string) (err error) { s.Addrs, err = ParseAddrs(v); return err },
	"VERBENA_LOG":    func(s *Settings, v string) (err error) { s.Log, err = parseLog(v); return err },
	"VERBENA_FAULTS": func(s *Settings, v string) error {
		f, err := ParseFaults(v)
		s.Faults = &f
		return err
	},

	// These are for programs under "verbena run". Only its preload reads the last.
	"VERBENA_EMULATE":    func(s *Settings, v string) (err error) { s.Emulate, err = ParseChoice(v, EmulateConnectX); return err },
	"VERBENA_IMPORT_KEY": func(s *Settings, v string) (err error) { s.ImportKey, err = parseAESKey(v); return err },
	"VERBENA_SYSFS":      func(*Settings, string) error { return nil },
}

// parseAESKey keeps the value out of its error, since it is a secret.
func parseAESKey(s string) ([]byte, error) {
	key, err := hex.DecodeString(squeeze(s))
	if err != nil || len(key) != 16 && len(key) != 32 {
		return nil, errors.New("not 32 or 64 hexadecimal digits")
	}
	return key, nil
}

// Variables returns the names of the variables, sorted.
func Variables() []string { return slices.Sorted(maps.Keys(variables)) }

// FromEnv reads this process's environment.
func FromEnv() (Settings, error) { return Parse(os.Environ()) }

// Parse reads the VERBENA_* entries of an environment. An empty value leaves the default.
func Parse(environ []string) (Settings, error) {
	var s Settings
	seen := map[string]string{}
	for _, entry := range environ {
		typed, value, _ := strings.Cut(entry, "=")
		name, value := strings.ToUpper(strings.TrimSpace(typed)), strings.TrimSpace(value)
		if !strings.HasPrefix(name, prefix) {
			continue
		}
		set, ok := variables[name]
		if !ok {
			return Settings{}, fmt.Errorf("unknown setting %s; there are %s", typed, strings.Join(Variables(), ", "))
		}
		if value == "" {
			continue
		}
		if earlier, ok := seen[name]; ok && earlier != value {
			return Settings{}, fmt.Errorf("%s is set twice, to %q and to %q", name, earlier, value)
		}
		seen[name] = value
		if err := set(&s, value); err != nil {
			return Settings{}, fmt.Errorf("%s: %w", typed, err)
		}
	}
	return s, nil
}

// ParseLink reads the name of a link.
func ParseLink(s string) (string, error) { return ParseChoice(s, LinkAuto, LinkSHM, LinkUDP) }

// parseLog returns a logger to standard error, or nil for none.
func parseLog(s string) (*slog.Logger, error) {
	if on, ok := parseSwitch(s); ok {
		if !on {
			return nil, nil
		}
		s = "debug"
	}
	var level slog.Level
	switch squeeze(s) {
	case "debug":
		level = slog.LevelDebug
	case "info":
		level = slog.LevelInfo
	case "warn", "warning":
		level = slog.LevelWarn
	case "error":
		level = slog.LevelError
	default:
		return nil, fmt.Errorf("%q is not one of debug, info, warn, error, off", s)
	}
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})), nil
}
