package main

import (
	"embed"
	"os"
	"strings"
	"text/template"

	"github.com/alecthomas/kong"

	"github.com/verbena-rdma/verbena"
)

type completionCmd struct {
	Shell choice `arg:"" placeholder:"bash|zsh|fish" help:"bash, zsh or fish."`
}

func (*completionCmd) Help() string {
	return `Examples:

	source <(verbena completion bash)
	verbena completion zsh > "${fpath[1]}/_verbena"
	verbena completion fish > ~/.config/fish/completions/verbena.fish`
}

//go:embed completion/*.tmpl
var completionScripts embed.FS

// A completed is a command or a flag, as the scripts need it.
type completed struct {
	Name, Short, Help string
	TakesValue        bool
	Values            string // between spaces
	Flags             []completed
}

// Run makes the script from the grammar, so that it cannot fall behind.
func (c *completionCmd) Run(k *kong.Context) error {
	var commands []completed
	for _, node := range k.Model.Children {
		command := completed{Name: node.Name, Help: summary(node.Help)}
		for _, arg := range node.Positional {
			command.Values += choices(arg.Tag.PlaceHolder)
		}
		for _, group := range node.AllFlags(true) {
			for _, flag := range group {
				command.Flags = append(command.Flags, completedFlag(flag))
			}
		}
		commands = append(commands, command)
	}
	script, err := template.ParseFS(completionScripts, "completion/"+string(c.Shell)+".tmpl")
	if err != nil {
		return err
	}
	return script.Execute(os.Stdout, commands)
}

func completedFlag(flag *kong.Flag) completed {
	c := completed{Name: flag.Name, Help: summary(flag.Help), TakesValue: !flag.IsBool(), Values: choices(flag.PlaceHolder)}
	if flag.Short != 0 {
		c.Short = string(flag.Short)
	}
	if flag.Name == "device" {
		c.Values = verbena.Software + " $(ls /sys/class/infiniband 2>/dev/null)"
	}
	return c
}

// choices lists the values in a placeholder such as shm|udp. One in capitals has none.
func choices(placeholder string) string {
	if placeholder != strings.ToLower(placeholder) {
		return ""
	}
	return strings.ReplaceAll(placeholder, "|", " ")
}

// summary is a help text's first sentence, without what a shell would trip over.
func summary(help string) string {
	first, _, _ := strings.Cut(help, ". ")
	return strings.NewReplacer("'", "", `"`, "", "[", "(", "]", ")", `\`, "").Replace(strings.TrimSuffix(first, "."))
}
