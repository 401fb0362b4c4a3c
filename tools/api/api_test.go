package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"strings"
	"testing"
)

// sample is an internal package and then a public one.
const sample = `package driver
type Flags uint8
const Fence Flags = 1
func (Flags) String() string { return "" }
---
package p
import "m/internal/driver"
type Flags = driver.Flags
const Fence = driver.Fence
var ErrFull error
type base struct{ Port int }
type Config struct { base; Depth int; Mode driver.Flags }
func (Config) Valid() bool { return true }
func (*Config) Reset() {}
type Hooks interface{ Get() }
func Open(name string) error { return nil }
`

type imported struct{ *types.Package }

func (i imported) Import(string) (*types.Package, error) { return i.Package, nil }

func featuresOf(t *testing.T, source string) []string {
	t.Helper()
	var last *types.Package
	files := token.NewFileSet()
	for i, text := range strings.Split(source, "---") {
		file, err := parser.ParseFile(files, "", text, 0)
		if err == nil {
			last, err = (&types.Config{Importer: imported{last}}).Check([]string{"m/internal/driver", "m/p"}[i], files, []*ast.File{file}, nil)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return features([]*types.Package{last})
}

func TestChanges(t *testing.T) {
	const same, grown = "", "these are new"
	for _, c := range []struct{ from, to, want string }{
		{"name string", "device string", same},
		{"driver", "moved", same},
		{"Depth int;", "Depth int; hidden int;", same},
		{"Depth int;", "Depth, Width int;", grown},
		{"var ErrFull", "var ErrFull, ErrEmpty", grown},
		{"func Open", "func open", "p.Open func(string) error"},
		{"name string", "name string, more ...int", "p.Open func(string) error"},
		{"var ErrFull", "var errFull", "p.ErrFull var error"},
		{"Flags = 1", "Flags = 2", "p.Fence const p.Flags = 1"},
		{"Flags uint8", "Flags uint16", "p.Flags type uint8"},
		{"String()", "Name()", "p.Flags.String method func() string"},
		{"Depth int;", "Depth uint;", "p.Config.Depth field int"},
		{"Port int", "port int", "p.Config.Port promoted field int"},
		{"Depth int;", "Depth int; hidden []int;", "p.Config comparable"},
		{"(Config) Valid", "(*Config) Valid", "p.Config.Valid method func() bool"},
		{"Reset()", "reset()", "p.Config.Reset pointer method func()"},
		{"Get()", "Get(); Put()", "p.Hooks type interface {Get}"},
	} {
		file := filepath.Join(t.TempDir(), "api.txt")
		if err := update(file, featuresOf(t, sample), reset); err != nil {
			t.Fatal(err)
		}
		now := featuresOf(t, strings.ReplaceAll(sample, c.from, c.to))
		err := update(file, now, check)
		if (err == nil) != (c.want == same) || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q to %q: got %v, want %q", c.from, c.to, err, c.want)
		}
		compatible := c.want == same || c.want == grown
		if added, after := update(file, now, add), update(file, now, check); (added == nil) != compatible || (after == nil) != compatible {
			t.Errorf("%q to %q: -add gave %v, and then the check %v", c.from, c.to, added, after)
		}
	}
}
